import json

from tests.helpers import run_script
from tests.web import site_environment


def test_a_page_ends_the_moment_it_is_unpublished_or_made_private(server):
    environment = site_environment(server.url, CACHEGUARD={"VIEWS": {"wagtail_serve": "live"}})
    seen = json.loads(run_script("from tests.sites.wagtail_site import main; main()", env=environment).stdout)
    texts = ["News: Story", "Story:", "News:", 404, "News: Scoop", "Scoop:", 302, 302, "News: Scoop", "Scoop:"]
    assert seen == [[text, text != 302] for text in texts]
