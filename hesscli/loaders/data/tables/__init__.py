"""CSV, TSV, Parquet and Excel tables. Arrow and calamine are imported only once one is read.

`text`, `workbook` or `parquet` opens a `DataTable`, the first two with `dialect`. `roles` shares its columns
among a model's inputs and outputs, after `recorded` has found those of a packed model. `columns` then reads
them, with `cells` and `one_hot`. If they do not fit, `advice` says what would.
"""
