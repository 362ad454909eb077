"""The operators' pages, a folder to a subject. `urls.py` lists them."""
