"""CSV files, as spreadsheets, loggers and people save them, read into Arrow tables.

`text` decodes a file, `header` finds the names of its columns, `cells` gives a table of text with
line numbers, and `columns` gives each column its type. `sheet` joins the first three for a small
table. A fault in a file is a ValueError.
"""
