"""A finished run as a cascade that answers new questions."""
