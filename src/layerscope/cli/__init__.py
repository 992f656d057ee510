"""The command line: thin callers of the library, which they import only when they run."""
