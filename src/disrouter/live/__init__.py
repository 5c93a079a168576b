"""The home of `pyfunc`, which exported MLflow models name as their loader. It cannot move."""
