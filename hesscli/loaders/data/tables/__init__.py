"""CSV, TSV, Parquet and Excel tables. Arrow and calamine are imported only once one is read.

`text`, `workbook` or `parquet` opens a `DataTable`, the first two with `dialect`. `columns` shares its
columns among a model's inputs and outputs, and `cells` turns them into arrays.
"""
