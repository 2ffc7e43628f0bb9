class UnavailableError(Exception):
    """This build or machine cannot make the listing; the message says why."""
