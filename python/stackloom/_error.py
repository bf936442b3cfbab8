class Error(RuntimeError):
    """A recording could not be made, or a source could not be read."""

    __module__ = "stackloom"
