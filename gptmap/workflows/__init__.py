"""What joins a source to a destination: the steps that several public functions share."""
