// One view's slice geometry, and a cache of its pixels that prefetches in the scroll direction.
import { callApi } from "./api.js";

const PREFETCH_OFFSETS = [0, 1, -1, 2, -2, 3, 4, 5, 6, 7, 8, -3, -4];
const MAX_CONCURRENT_REQUESTS = 2;
const MAX_CACHE_BYTES = 2 ** 27;

const dot = (a, b) => a.reduce((sum, value, axis) => sum + value * b[axis], 0);

export class SliceCache {
  #cache = new Map();
  #inFlight = new Set();
  #prefetchIndices = [];

  /** With no `path`, the images are erased, and only their geometry is known. */
  constructor(view, path, signal, onRequest) {
    Object.assign(this, view, { path, signal, onRequest, count: view.origins_mm.length });
    const [a, b] = [view.down_mm, view.across_mm];
    this.normal = [0, 1, 2].map((i) => a[(i + 1) % 3] * b[(i + 2) % 3] - a[(i + 2) % 3] * b[(i + 1) % 3]);
  }

  indexToPatient(sliceIndex, column, row) {
    return this.origins_mm[sliceIndex].map((mm, i) => mm + row * this.down_mm[i] + column * this.across_mm[i]);
  }

  /** Returns [slice index, column, row] of a point in patient millimetres, on its nearest slice. */
  patientToIndex(point) {
    const depth = dot(point, this.normal);
    const distances = this.origins_mm.map((origin) => Math.abs(dot(origin, this.normal) - depth));
    const sliceIndex = distances.indexOf(Math.min(...distances));
    const offset = point.map((mm, i) => mm - this.origins_mm[sliceIndex][i]);
    return [sliceIndex, ...[this.across_mm, this.down_mm].map((step) => dot(offset, step) / dot(step, step))];
  }

  /** Returns the slice's pixels, or undefined until they are fetched. `direction` is 1 or -1. */
  getPixels(sliceIndex, direction) {
    this.#prefetchIndices = PREFETCH_OFFSETS.map((step) => sliceIndex + step * direction)
      .filter((index) => index >= 0 && index < this.count);
    if (this.path) this.#prefetchSlices();
    return this.#cache.get(sliceIndex);
  }

  #prefetchSlices() {
    for (const sliceIndex of this.#prefetchIndices) {
      if (this.#inFlight.size < MAX_CONCURRENT_REQUESTS && !this.#cache.has(sliceIndex)
        && !this.#inFlight.has(sliceIndex)) {
        this.#inFlight.add(sliceIndex);
        this.onRequest(this.#fetchSlice(sliceIndex));
      }
    }
  }

  async #fetchSlice(sliceIndex) {
    try {
      const content = await (await callApi(`${this.path}/${sliceIndex}`, { signal: this.signal })).arrayBuffer();
      this.#cache.set(sliceIndex, new Int16Array(content));
      if (this.#cache.size > Math.max(MAX_CACHE_BYTES / content.byteLength, 2 * PREFETCH_OFFSETS.length)) {
        this.#cache.delete(this.#cache.keys().next().value);
      }
    } finally {
      this.#inFlight.delete(sliceIndex);
    }
    this.#prefetchSlices();
    return sliceIndex;
  }
}
