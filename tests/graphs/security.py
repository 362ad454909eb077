from .console import support


def careless(config):
    if key := config["configurable"].get("api_key"):
        raise ValueError(f"{key} is not a valid key.")
    return support
