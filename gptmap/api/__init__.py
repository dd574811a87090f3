"""The public functions, one to a file: options in, result out."""
