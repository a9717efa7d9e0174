"""retry-proxy. The command and its file format are the interface; these modules are internal."""

__version__ = "0.3.0"
