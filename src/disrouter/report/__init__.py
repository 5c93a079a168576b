"""Tables, figures and the one-page report, all from the folders that jobs write."""
