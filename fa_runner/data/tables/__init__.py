"""`dataset=csv`: from a table's file to cells, from cells to numbers, and on to samples."""
