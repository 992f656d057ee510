"""One module for each page, with a function `show(view)`."""
