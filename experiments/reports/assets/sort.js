for (const section of document.querySelectorAll("section.pairs")) {
  const body = section.querySelector("tbody");
  const basis = section.querySelector("select");
  const headers = [...section.querySelectorAll("th[aria-sort]")];

  const sort = () => {
    const header = headers.find((each) => each.ariaSort !== "none");
    if (!header) return;
    const sign = header.ariaSort === "ascending" ? 1 : -1;
    const key = (row) => {
      const { before, after } = row.cells[header.cellIndex].dataset;
      const [from, to] = [parseFloat(before), parseFloat(after)];
      const value = { before: from, after: to, change: to - from }[basis.value];
      return Number.isNaN(value) ? Number.MAX_VALUE : sign * value; // no score goes last
    };
    body.append(...[...body.rows].sort((a, b) => key(a) - key(b)));
  };

  basis.addEventListener("change", sort);
  for (const header of headers) {
    header.querySelector("button").addEventListener("click", () => {
      const order = header.ariaSort === "descending" ? "ascending" : "descending";
      for (const each of headers) each.ariaSort = each === header ? order : "none";
      sort();
    });
  }
}
