// The workbench only shows and hides panels. Every number in them came from Python.
function setUpWorkbench(bench) {
  const [site, kind, tamper] = ["site", "kind", "tamper"].map((name) => bench.querySelector(`[name=${name}]`));

  function show() {
    // The tamper replaces the mean, and the witness is about the first component's mean. Neither applies elsewhere.
    const isMean = kind.value === "mean";
    if (tamper && !isMean) tamper.checked = false;
    const tampered = Boolean(tamper?.checked);
    for (const panel of bench.querySelectorAll(".panel")) {
      panel.hidden = panel.dataset.site !== site.value || panel.dataset.kind !== (tampered ? bench.dataset.tamper : kind.value);
    }
    const witnessed = isMean && site.selectedIndex === 0;
    bench.querySelectorAll(".witness").forEach((witness, index) => (witness.hidden = !witnessed || index !== Number(tampered)));
  }

  tamper?.addEventListener("change", () => (kind.value = "mean"));
  bench.addEventListener("change", show);
  addEventListener("pageshow", show);
  show();
}

// A player shows one column of its filmstrip, enlarged.
function setUpPlayer(film) {
  const [button, slider] = ["button", "input"].map((name) => film.querySelector(name));
  const [steps, ...rows] = [...film.querySelectorAll("tr")].map((row) => [...row.children].slice(1));
  const screens = film.querySelectorAll(".screens img");
  let timer = null;

  function show() {
    screens.forEach((screen, row) => (screen.src = rows[row][slider.value].firstElementChild.src));
    film.querySelector("output").textContent = `step ${steps[slider.value].textContent}`;
  }

  function advance() {
    slider.value = (slider.valueAsNumber + 1) % steps.length;
    show();
  }

  function pause() {
    clearInterval(timer);
    timer = null;
    button.textContent = "Play";
  }

  button.addEventListener("click", () => {
    if (timer) return pause();
    timer = setInterval(advance, 250);
    button.textContent = "Pause";
  });
  slider.addEventListener("input", () => {
    pause();
    show();
  });
  addEventListener("pageshow", show);
  show();
}

function setUpCopy(button) {
  const code = button.parentElement.querySelector("pre");
  button.addEventListener("click", () => {
    // Unlike navigator.clipboard, this also works over plain HTTP and in a notebook's frame.
    getSelection().selectAllChildren(code);
    button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl-C";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });
}

document.querySelectorAll(".workbench").forEach(setUpWorkbench);
document.querySelectorAll("figure.player").forEach(setUpPlayer);
document.querySelectorAll("button.copy").forEach(setUpCopy);

// A report does not store its own location, so that it can be moved.
if (location.protocol === "file:") {
  const folder = decodeURIComponent(location.pathname).replace(/\/[^/]*$/, "").replace(/^\/(?=[A-Za-z]:)/, "");
  const quoted = /^[\w/.:-]+$/.test(folder) ? folder : `'${folder.replaceAll("'", "'\\''")}'`;
  document.querySelectorAll(".folder").forEach((place) => (place.textContent = quoted));
}
