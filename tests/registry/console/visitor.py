"""A browser without the browser: cookies, redirects and forms, over plain HTTP."""

from html.parser import HTMLParser
from http.cookies import SimpleCookie
from urllib.parse import urlencode

from yarl import URL

from tests.hosting.wire import send


class Page(HTMLParser):
    def __init__(self, url, reply):
        super().__init__()
        self.url, (self.status, self.headers, self.body) = url, reply
        self.elements, self.forms, self._texts = [], [], []
        self.feed(reply.body.decode())

    @property
    def text(self):
        return " ".join("".join(self._texts).split())

    def ids(self, prefix):
        """Of the elements that have one with this prefix, and without it."""
        every = (attributes.get("id", "") for _, attributes in self.elements)
        return [each.removeprefix(prefix) for each in every if each.startswith(prefix)]

    def addresses(self, *names):
        return [
            self.url.join(URL(attributes[name], encoded=True))
            for _, attributes in self.elements
            for name in names
            if name in attributes
        ]

    def form(self, action):
        """The address and the hidden fields of the first form that has a button for an action."""
        return next(
            (self.url.join(URL(each, encoded=True)), hidden)
            for actions, hidden in self.forms
            for each in actions
            if each.partition("#")[0].endswith(action)
        )

    @property
    def next(self):
        found = (each["href"] for _, each in self.elements if each.get("rel") == "next")
        return next((self.url.join(URL(each, encoded=True)) for each in found), None)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, attributes := dict(attrs)))
        if tag == "form":
            self.forms.append(([attributes["action"]], {}))
        elif attributes.get("type") == "hidden":
            self.forms[-1][1][attributes["name"]] = attributes["value"]
        elif "formaction" in attributes:
            self.forms[-1][0].append(attributes["formaction"])

    def handle_data(self, data):
        self._texts.append(data)


class Visitor:
    def __init__(self, base, **headers):
        self.base, self.cookies = URL(base), SimpleCookie()
        self.headers = {name.replace("_", "-"): value for name, value in headers.items()}

    def get(self, address):
        return self._ask("GET", address, None)

    def post(self, address, fields):
        return self._ask("POST", address, urlencode(fields).encode())

    def press(self, page, action, **typed):
        address, hidden = page.form(action)
        return self.post(address, hidden | typed)

    def sign_in(self, token, address="/login"):
        return self.press(self.get(address), "login", token=token)

    def _ask(self, method, address, body):
        url = self.base.join(URL(str(address), encoded=True))
        assert url.origin() == self.base.origin()
        cookies = "; ".join(f"{key}={each.coded_value}" for key, each in self.cookies.items())
        headers = {"Accept": "text/html", "Cookie": cookies} | self.headers
        reply = send(self.base, method, url.raw_path_qs, body, headers=headers)
        for cookie in reply.headers.get_all("Set-Cookie", []):
            self.cookies.load(cookie)
        if reply.status == 303:
            return self.get(url.join(URL(reply.headers["Location"], encoded=True)))
        return Page(url, reply)
