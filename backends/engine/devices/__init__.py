"""The only code that knows one vendor's device from another's."""
