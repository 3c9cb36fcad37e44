// Fetches the page again every second and swaps its figures in. The server has escaped them.
async function refresh() {
  const live = document.getElementById("live");
  try {
    if (!document.hidden && getSelection().isCollapsed) {
      const response = await fetch(location.href, { redirect: "error", signal: AbortSignal.timeout(5000) });
      if (!response.ok) throw new Error(response.statusText);
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      document.querySelector("main").replaceWith(page.querySelector("main"));
      live.textContent = "Live";
      live.className = "";
    }
  } catch {
    live.textContent = "Not updating: the site does not answer, or you are logged out";
    live.className = "bad";
  }
  setTimeout(refresh, 1000);
}
setTimeout(refresh, 1000);
