// Zoom and search inside an exported flame graph. The sizes are those of svg.rs.
(() => {
  const graph = document.currentScript?.closest("svg");
  const search = graph?.querySelector(".search");
  if (!graph || !search) return;
  const [, , drawnWidth, height] = (graph.getAttribute("viewBox") ?? "").split(" ").map(Number);
  let fullWidth = drawnWidth;
  const boxes = [...graph.querySelectorAll(".box")].map((element) => {
    const [left, share, depth] = (element.getAttribute("data-at") ?? "").split(" ").map(Number);
    return { element, left, share, depth, name: element.getAttribute("data-name") ?? "" };
  });
  /** @type {{ functions: [name: string, share: number][], isWhole: boolean }} */
  const { functions, isWhole } = JSON.parse(graph.querySelector("metadata")?.textContent ?? "");

  /** @param {(typeof boxes)[number]} focus */
  function zoom(focus) {
    for (const { element, left, share, name } of boxes) {
      const from = Math.max(0, (left - focus.left) / focus.share);
      const width = (Math.min(1, (left + share - focus.left) / focus.share) - from) * (fullWidth - 20);
      const [, rectangle, text] = element.children;
      const room = Math.floor((width - 6) / 6.7);
      element.setAttribute("display", width > 0.1 ? "inline" : "none");
      rectangle.setAttribute("x", `${10 + from * (fullWidth - 20)}`);
      rectangle.setAttribute("width", `${Math.max(0, width)}`);
      text.setAttribute("x", `${14 + from * (fullWidth - 20)}`);
      text.textContent = name.length <= room ? name : room < 3 ? "" : `${name.slice(0, room - 1)}…`;
    }
  }

  // A phone would shrink the whole image, text and all. Narrower boxes keep the text's size.
  const available = Math.min(innerWidth, screen.width);
  if (graph.matches(":root") && available < drawnWidth && boxes.length > 0) {
    fullWidth = available;
    graph.setAttribute("viewBox", `0 0 ${fullWidth} ${height}`);
    graph.setAttribute("width", `${innerWidth}`);
    graph.setAttribute("height", `${(height * innerWidth) / fullWidth}`);
    search.setAttribute("x", `${fullWidth - 10}`);
    zoom(boxes[0]);
  }

  for (const box of boxes) box.element.addEventListener("click", () => zoom(box));
  search.textContent = "Search";
  search.setAttribute("cursor", "pointer");
  search.addEventListener("click", () => {
    const wanted = prompt("Find the functions whose name contains")?.toLowerCase() ?? "";
    /** @param {string} name */
    const isWanted = (name) => wanted !== "" && name.toLowerCase().includes(wanted);
    let [drawn, end] = [0, 0];
    for (const { element, left, share, name } of boxes) {
      const matches = isWanted(name) && !element.classList.contains("process");
      element.classList.toggle("found", matches);
      // A match inside another is counted already.
      if (matches && left >= end - 1e-6) [drawn, end] = [drawn + share, left + share];
    }
    // Narrow boxes are not drawn, but each function's whole share is known.
    const shares = functions.filter(([name]) => isWanted(name)).map(([, share]) => share);
    const found = shares.reduce((a, b) => Math.max(a, b), drawn);
    const isExact = isWhole || (shares.length === 1 && found < shares[0] + 5e-4);
    const result = `is in ${isExact ? "" : "at least "}${(100 * found).toFixed(1)}%`;
    search.textContent = wanted ? `Search: “${wanted}” ${result}` : "Search";
  });
})();
