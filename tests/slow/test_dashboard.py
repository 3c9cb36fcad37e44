"""The dashboard, in a real browser."""

import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from cacheguard_flask import dashboard_blueprint
from tests.servers import Redis, program
from tests.web import WebServer, site_environment

QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.mark.parametrize("framework", ["django", "flask"])
def test_the_dashboard(framework, tmp_path, make_guard):
    database = str(tmp_path / "site.sqlite3")
    with Redis() as server, sync_playwright() as playwright:
        if framework == "django":
            migrate = [sys.executable, "-m", "django", "migrate", "-v0"]
            subprocess.run(migrate, env=site_environment(server.url, DATABASE=database), check=True)
            path, stranger, operator = "/admin/cacheguard_django/dashboard/", "/login?name=a", "/login?name=b&super"
        else:
            path, stranger, operator = "/cacheguard/", "/remember?name=a", "/remember?name=operator"
        with WebServer(framework, "threads", server.url, 1, DATABASE=database) as site:
            page = playwright.chromium.launch(executable_path=program("chromium"), args=QUIET).new_page()
            assert site.get(path).status in (302, 403) and site.get(f"{path}?asset=dashboard.js").status in (302, 403)
            page.goto(site.url + stranger)
            assert page.goto(site.url + path).status == 403
            page.goto(site.url + operator)

            requested, complaints = [], []
            page.on("request", lambda request: requested.append(request.url))
            page.on("console", lambda message: complaints.append((message.location["url"], message.text)))
            assert "default-src 'none'" in page.goto(site.url + path).headers["content-security-policy"]
            expect(page.get_by_text("No alerts")).to_be_visible()

            worker = make_guard(server.url, prefix="" if framework == "django" else "cacheguard:site:")
            for key in [HOSTILE, "session:hunter2"] * 3000:
                worker.get_or_load(key, lambda: "a cached value")
            expect(page.get_by_text(HOSTILE).first).to_be_visible(timeout=20_000)  # without a reload
            expect(page.locator(".loads polyline")).to_be_attached(timeout=20_000)
            assert "hunter2" not in page.content() and "a cached value" not in page.content()
            assert page.locator("img, form").count() == 0

            server.kill()
            expect(page.get_by_role("alert")).to_contain_text("is unavailable", timeout=20_000)
            assert page.reload().status == 200
            assert [text for url, text in complaints if "favicon" not in url] == []
            assert all(url.startswith(site.url) for url in requested)


@pytest.mark.django_db
def test_a_permission_opens_it_to_staff(client, django_user_model):
    from django.contrib.auth.models import Permission

    user = django_user_model.objects.create(username="a", is_staff=True)
    user.user_permissions.add(Permission.objects.get(codename="view_dashboard"))
    client.force_login(user)
    assert b"/admin/cacheguard_django/dashboard/" in client.get("/admin/").content
    assert client.get("/admin/cacheguard_django/dashboard/").status_code == 200


def test_the_blueprint_cannot_be_made_without_an_access_check():
    with pytest.raises(TypeError, match="access check"):
        dashboard_blueprint(True)
