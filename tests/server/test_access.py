import httpx2
import pytest

from tests.server.rig import error_of

KEY = "open sesame"
NOTHING = {"captions": []}


def test_a_key_guards_all_but_health_and_the_page(rig):
    server = rig(key=KEY)
    document = server.http.get("/openapi.json").json()
    routes = [(method, path) for path, methods in document["paths"].items() for method in methods]
    routes += [("get", path) for path in ("/docs", "/openapi.json", "/docs/swagger-ui.css", "/nothing")]
    with httpx2.Client(base_url=server.url, trust_env=False) as stranger:
        for offered in (b"", b"Bearer", b"Bearer open", b"Bearer \xff", b"Basic !", KEY.encode()):
            headers = {"Authorization": offered}
            let_in = [
                route for route in routes if stranger.request(*route, headers=headers).status_code != 401
            ]
            assert let_in == [("get", "/health")]
        assert {stranger.get(path).status_code for path in ("/", "/page.js", "/page.css")} == {200}
        assert stranger.get("/docs").headers["www-authenticate"].startswith("Basic")
        assert stranger.get("/docs", auth=("anyone", KEY)).status_code == 200
        assert stranger.post("/rewrite", json=NOTHING, auth=("anyone", KEY)).status_code == 401
    assert server.http.post("/rewrite", json=NOTHING).status_code == 200


@pytest.mark.parametrize(
    ("host", "origin", "allowed"),
    [
        ("proxy.example", None, True),
        ("localhost:8000", "http://localhost:8000", True),
        ("[::1]:8000", "http://[::1]:8000", True),
        ("127.0.0.1:8000", "https://captions.example", True),
        ("127.0.0.1:8000", "https://other.example", False),
        ("localhost:8000", "http://localhost:3000", False),
        ("rebound.example:8000", "http://rebound.example:8000", False),
        ("127.0.0.1:8000", "null", False),
        ("127.0.0.1:8000", "http://[", False),
    ],
)
def test_without_a_key_only_our_own_page_may_post(rig, host, origin, allowed):
    """These are only the texts of headers: every request goes to the rig."""
    server = rig(hosts=("Captions.example",), load=False)
    headers = {"Host": host} | ({"Origin": origin} if origin else {})
    code = error_of(server.http.post("/rewrite", json=NOTHING, headers=headers))[1]
    assert code == ("loading" if allowed else "foreign_origin")
