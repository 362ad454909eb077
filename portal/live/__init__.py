"""Live pages: a topic is announced, and the pages that show it fetch that part of themselves again.

Messages hold only a topic's name, so losing one delays a page and changes nothing else.
"""
