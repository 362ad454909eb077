"""A change form as a browser holds it: opened now, and posted whenever the test likes."""

from html.parser import HTMLParser


class OpenForm(HTMLParser):
    """`fields` has what the page's controls would send, as a list for each name."""

    def __init__(self, operator, path):
        super().__init__()
        self.operator, self.path = operator, path
        self._read(operator.http.get(path).raise_for_status())

    def save(self, **typed):
        """Type into the form, where `None` unticks a box. The page that comes back stays open."""
        fields = {name: value for name, value in (self.fields | typed).items() if value is not None}
        reply = self.operator.http.post(self.path, data=fields | {"_continue": "Save"})
        self._read(reply.raise_for_status())
        return reply

    def _read(self, reply):
        self.fields, self._select, self._textarea, self._is_inside = {}, None, None, False
        self.feed(reply.text)

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        if tag == "form":
            self._is_inside = given.get("id", "").endswith("_form")
        elif tag == "select":
            self._select = given.get("name")
        elif tag == "textarea":
            self._textarea = given.get("name")
        elif tag == "option" and "selected" in given:
            self._add(self._select, given["value"])
        elif tag == "input" and given.get("type") != "checkbox":
            self._add(given.get("name"), given.get("value", ""))
        elif tag == "input" and "checked" in given:
            self._add(given.get("name"), given.get("value", "on"))

    def handle_data(self, data):
        self._add(self._textarea, data.strip())

    def handle_endtag(self, tag):
        self._textarea = None

    def _add(self, name, value):
        if name and self._is_inside:
            self.fields.setdefault(name, []).append(value)
