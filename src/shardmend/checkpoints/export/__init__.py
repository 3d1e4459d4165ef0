"""Planning what an exported model or adapter folder holds."""
