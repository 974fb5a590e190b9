// One MPR view on a canvas. The image and the contours are always drawn for the same slice.
import { h, setChildren, withErrorToast } from "./dom.js";
import { SliceCache } from "./slice-cache.js";

const COLOURS = { result: "#ff4d4d", approved: "#35d07f", cursor: "#4cc3e0", hint: "#e0a800" };
const SLICE_STEPS_BY_KEY = { ArrowUp: 1, ArrowDown: -1, PageUp: 10, PageDown: -10 };
const CURSOR_STEPS_BY_KEY = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

/** Returns the patient orientation letter (L, R, P, A, H or F) of `sign` times an LPS `direction`. */
function getOrientationLetter(direction, sign) {
  const magnitudes = direction.map(Math.abs);
  const axis = magnitudes.indexOf(Math.max(...magnitudes));
  return (direction[axis] * sign > 0 ? "LPH" : "RAF")[axis];
}

export class Pane {
  constructor(plane, view, path, signal, viewerState) {
    Object.assign(this, { plane, viewerState, sliceIndex: 0, direction: 1 });
    this.slices = new SliceCache(view, path && `${path}/${plane}`, signal,
      withErrorToast(async (pendingIndex) => (await pendingIndex) === this.sliceIndex && this.draw()));
    this.image = new OffscreenCanvas(view.columns, view.rows);
    this.canvas = h("canvas", {
      tabindex: 0, role: "application", "aria-label": `${plane} view`,
      onwheel: (event) => { event.preventDefault(); this.scrollToSlice(this.sliceIndex - Math.sign(event.deltaY)); },
      onkeydown: (event) => this.handleKey(event),
      onclick: (event) => this.pickPoint(...this.screenToPixel(event.offsetX, event.offsetY)),
    });
    this.slider = h("input", { type: "range", max: this.slices.count - 1, "aria-label": `${plane} slice`,
      oninput: () => this.scrollToSlice(this.slider.valueAsNumber) });
    this.caption = h("span", { class: "caption" });
    const sides = { left: [view.across_mm, -1], right: [view.across_mm, 1], top: [view.down_mm, -1] };
    this.element = h("div", { class: `pane ${plane}` }, this.canvas, this.caption, this.slider,
      Object.entries(sides).map(([side, axis]) => h("span", { class: `side ${side}` }, getOrientationLetter(...axis))));
    new ResizeObserver(() => this.draw()).observe(this.element);
  }

  scrollToSlice(sliceIndex) {
    const [, column, row] = this.slices.patientToIndex(this.viewerState.cursor);
    const targetIndex = Math.max(0, Math.min(sliceIndex, this.slices.count - 1));
    this.direction = targetIndex < this.sliceIndex ? -1 : 1;
    this.viewerState.moveCursor(this.slices.indexToPatient(targetIndex, column, row));
  }

  pickPoint(column, row) {
    if (this.element.ariaBusy === "true") return; // another slice is still on the screen
    if (column < 0 || row < 0 || column > this.slices.columns - 1 || row > this.slices.rows - 1) return;
    this.viewerState.moveCursor(this.slices.indexToPatient(this.sliceIndex, column, row), { picked: true });
  }

  handleKey(event) {
    const [, column, row] = this.slices.patientToIndex(this.viewerState.cursor);
    const move = event.shiftKey && CURSOR_STEPS_BY_KEY[event.key];
    if (move) this.pickPoint(column + 2 * move[0], row + 2 * move[1]);
    else if (event.key === "Enter") this.pickPoint(column, row);
    else if (SLICE_STEPS_BY_KEY[event.key]) this.scrollToSlice(this.sliceIndex + SLICE_STEPS_BY_KEY[event.key]);
    else return;
    event.preventDefault();
  }

  screenToPixel(x, y) {
    const { x: column, y: row } = this.pixelToScreen.inverse().transformPoint({ x, y });
    return [column, row];
  }

  /** Sets `pixelToScreen`, preserving the aspect ratio in millimetres. A zoom is about `zoomCentre`. */
  updateTransform(width, height) {
    const { columns, rows, across_mm, down_mm } = this.slices;
    const [across, down] = [Math.hypot(...across_mm), Math.hypot(...down_mm)];
    const scale = this.viewerState.zoom * Math.min(width / (columns * across), height / (rows * down));
    const [, x, y] = this.viewerState.zoom > 1
      ? this.slices.patientToIndex(this.viewerState.zoomCentre) : [0, (columns - 1) / 2, (rows - 1) / 2];
    this.pixelToScreen = new DOMMatrix().translate(width / 2, height / 2)
      .scale(scale * across, scale * down).translate(-x, -y);
  }

  paintPixels(pixels) {
    const [low, high] = this.viewerState.window;
    const data = new ImageData(this.image.width, this.image.height);
    const colours = new Uint32Array(data.data.buffer), gain = 255 / (high - low);
    for (let i = 0; i < pixels.length; i++) {
      colours[i] = 0xff000000 | Math.max(0, Math.min(255, (pixels[i] - low) * gain) | 0) * 0x010101;
    }
    this.image.getContext("2d").putImageData(data, 0, 0);
  }

  draw() {
    const [sliceIndex, column, row] = this.slices.patientToIndex(this.viewerState.cursor);
    this.sliceIndex = this.slider.value = sliceIndex;
    const pixels = this.slices.getPixels(sliceIndex, this.direction);
    const { clientWidth: width, clientHeight: height } = this.canvas;
    this.updateTransform(width, height);
    this.element.ariaBusy = Boolean(this.slices.path && !pixels);
    if (!width || (this.slices.path && !pixels)) return;
    Object.assign(this.canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const context = this.canvas.getContext("2d");
    const matrix = new DOMMatrix().scale(devicePixelRatio).multiply(this.pixelToScreen);
    if (pixels) {
      this.paintPixels(pixels);
      context.setTransform(matrix);
      context.drawImage(this.image, -0.5, -0.5);
      context.resetTransform();
    }
    const strokeOutline = (kind, outline) => {
      const path = new Path2D();
      path.addPath(new Path2D(outline), matrix);
      Object.assign(context, { strokeStyle: COLOURS[kind], lineWidth: 2 * devicePixelRatio, lineJoin: "round" });
      context.stroke(path);
    };
    for (const { kind, outlines } of this.viewerState.showsContours ? this.viewerState.overlays : []) {
      for (const points of outlines[this.plane][sliceIndex] ?? []) strokeOutline(kind, `M${points.join(" ")}Z`);
    }
    const [dx, dy] = [5 / this.pixelToScreen.a, 5 / this.pixelToScreen.d];
    strokeOutline("cursor", `M${column - dx} ${row}h${2 * dx}M${column} ${row - dy}v${2 * dy}`);
    const [hintIndex, x, y] = this.viewerState.hint ? this.slices.patientToIndex(this.viewerState.hint) : [];
    if (hintIndex === sliceIndex) {
      const [rx, ry] = [2 * dx, 2 * dy];
      strokeOutline("hint", `M${x - rx} ${y}a${rx} ${ry} 0 0 0 ${2 * rx} 0a${rx} ${ry} 0 0 0 ${-2 * rx} 0`);
    }
    setChildren(this.caption, `${this.plane[0].toUpperCase()}${this.plane.slice(1)} ${sliceIndex + 1} / ${this.slices.count}`);
  }
}
