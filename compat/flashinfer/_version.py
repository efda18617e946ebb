__version__ = "0.6.18+octavo"
