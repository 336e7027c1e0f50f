"""The texts in a program's own files: where they stand, how the program reads them, and how to write others there."""
