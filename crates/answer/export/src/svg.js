// Zoom and search inside an exported flame graph. The sizes are those of svg.rs.
(() => {
  const graph = document.currentScript?.closest("svg");
  const search = graph?.querySelector(".search");
  if (!graph || !search) return;
  const boxes = [...graph.querySelectorAll(".box")].map((element) => {
    const [left, share, depth] = (element.getAttribute("data-at") ?? "").split(" ").map(Number);
    return { element, left, share, depth, name: element.getAttribute("data-name") ?? "" };
  });

  /** @param {(typeof boxes)[number]} focus */
  function zoom(focus) {
    for (const { element, left, share, name } of boxes) {
      const from = Math.max(0, (left - focus.left) / focus.share);
      const width = (Math.min(1, (left + share - focus.left) / focus.share) - from) * 1180;
      const [, rectangle, text] = element.children;
      const room = Math.floor((width - 6) / 6.7);
      element.setAttribute("display", width > 0.1 ? "inline" : "none");
      rectangle.setAttribute("x", `${10 + from * 1180}`);
      rectangle.setAttribute("width", `${Math.max(0, width)}`);
      text.setAttribute("x", `${14 + from * 1180}`);
      text.textContent = name.length <= room ? name : room < 3 ? "" : `${name.slice(0, room - 1)}…`;
    }
  }

  for (const box of boxes) box.element.addEventListener("click", () => zoom(box));
  search.textContent = "Search";
  search.setAttribute("cursor", "pointer");
  search.addEventListener("click", () => {
    const wanted = prompt("Find the functions whose name contains")?.toLowerCase() ?? "";
    let [found, end] = [0, 0];
    for (const { element, left, share, name } of boxes) {
      const matches = wanted !== "" && name.toLowerCase().includes(wanted);
      element.classList.toggle("found", matches);
      // A match inside another is counted already.
      if (matches && left >= end - 1e-6) [found, end] = [found + share, left + share];
    }
    search.textContent = wanted ? `Search: “${wanted}” is in ${(100 * found).toFixed(1)}%` : "Search";
  });
})();
