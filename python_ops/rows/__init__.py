"""Tables of rows, as spreadsheets and scripts save them."""
