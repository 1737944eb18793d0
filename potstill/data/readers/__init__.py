"""One reader for each way of keeping labels. A file's reader gives a `Grid`, and all end in a `Table`."""
