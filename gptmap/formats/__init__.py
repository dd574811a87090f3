"""Reading and writing the file formats that hold arrays. Nothing here knows about models."""
