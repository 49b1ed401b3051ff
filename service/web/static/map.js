// The picture and its boxes in Leaflet. At zoom 0 a pixel of the image is one of the screen.

import { call, json } from "./api.js";
import { $, element, say } from "./dom.js";

const MAX_ZOOM = 4;
// Boxes are drawn this far past each edge, as a share of the view, so that a drag finds them there.
const MARGIN = 0.25;
const PIXELS = { ...L.CRS.Simple, transformation: new L.Transformation(1, 0, 1, 0) };

/** Fetches its tiles, since an <img> cannot send the key. */
const Tiles = L.GridLayer.extend({
  createTile({ x, y, z }, done) {
    const { path, side, finest } = this.options;
    const tile = element("canvas", { width: side, height: side, loading: new AbortController() });
    call(`${path}/tiles/${finest - z}/${x}/${y}`, { signal: tile.loading.signal })
      .then(async (response) => {
        const bitmap = await createImageBitmap(await response.blob());
        tile.getContext("2d").drawImage(bitmap, 0, 0);
        bitmap.close();
        done(null, tile);
      })
      .catch((error) => tile.loading.signal.aborted || done(error, tile));
    return tile;
  },
});

export class Viewer {
  selected = -1;
  #canvas = element("canvas");
  #frame = 0;

  /** `place` is x, y and zoom. Everything ends with `signal`. */
  constructor(boxes, place, { onPick, onMove }, signal) {
    this.boxes = boxes;
    const bounds = (this.bounds = L.latLngBounds([0, 0], [boxes.image.height, boxes.image.width]));
    const map = (this.map = L.map($("map"), {
      crs: PIXELS,
      minZoom: -20,
      maxZoom: MAX_ZOOM,
      zoomSnap: 0,
      wheelPxPerZoomLevel: 80,
      attributionControl: false,
    }));
    map.options.minZoom = Math.min(map.getBoundsZoom(bounds), 0) - 2;
    const showAll = () => map.fitBounds(bounds, { padding: [12, 12], maxZoom: 2 });
    if (place) map.setView([place[1], place[0]], place[2]);
    else showAll();
    $("fit").onclick = showAll;
    // It takes any element, and moves it with the map until the next drawing.
    this.overlay = L.svgOverlay(this.#canvas, bounds).addTo(map);

    const under = ({ latlng }) => boxes.at(latlng.lng, latlng.lat, 8 / 2 ** map.getZoom());
    map.on("click", (event) => onPick(under(event)));
    map.on("mousemove", L.Util.throttle((event) => {
      if (!signal.aborted) $("map").classList.toggle("over", under(event) >= 0);
    }, 80));
    map.on("moveend", () => {
      const { lng, lat } = map.getCenter();
      onMove([Math.round(lng), Math.round(lat), +map.getZoom().toFixed(2)]);
      this.redraw();
    });
    const resizing = new ResizeObserver(() => map.invalidateSize({ debounceMoveend: true }));
    resizing.observe($("map"));
    signal.addEventListener("abort", () => {
      resizing.disconnect();
      cancelAnimationFrame(this.#frame);
      // Leaflet 1.9 would go on to finish a zoom on the map that has gone.
      map._animatingZoom = false;
      map.off("moveend").remove();
    });
  }

  async addPicture(path, signal) {
    const fail = (error) =>
      signal.aborted || say("picture-note", `The picture cannot be shown. ${error.message}`);
    try {
      let picture;
      while (!(picture = await json(`${path}/picture`, signal)).ready) {
        say("picture-note", `Preparing the picture… ${picture.progress}%`);
      }
      say("picture-note", "");
      // A dense screen takes the tiles of the next level down, at half their size.
      const finest = devicePixelRatio >= 1.5 ? -1 : 0, side = picture.tile_side;
      const tiles = new Tiles({
        path, side, finest,
        tileSize: side * 2 ** finest,
        bounds: this.bounds,
        minZoom: -Infinity,
        minNativeZoom: finest - picture.levels + 1,
        maxNativeZoom: finest,
        updateWhenZooming: false,
      });
      tiles.on("tileunload", ({ tile }) => tile.loading.abort());
      tiles.on("loading", () => say("picture-note", ""));
      tiles.on("tileerror", ({ error }) => fail(error)).addTo(this.map);
    } catch (error) {
      fail(error);
    }
  }

  /** Centres a box, near enough to see it. */
  visit(index) {
    const { x, y, length } = this.boxes, size = this.map.getSize();
    const filling = Math.log2((0.6 * Math.min(size.x, size.y)) / length[index]);
    const legible = Math.max(this.map.getZoom(), Math.log2(40 / length[index]));
    this.map.setView([y[index], x[index]], Math.min(legible, filling));
  }

  /** At most once a frame. */
  redraw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = requestAnimationFrame(() => {
      const view = this.map.getBounds().pad(MARGIN), scale = 2 ** this.map.getZoom();
      const { x: width, y: height } = this.map.getSize().multiplyBy(1 + 2 * MARGIN);
      const density = Math.min(devicePixelRatio, 2), canvas = this.#canvas;
      const size = { width: Math.round(width * density), height: Math.round(height * density) };
      if (canvas.width !== size.width || canvas.height !== size.height) Object.assign(canvas, size);
      const area = { left: view.getWest(), top: view.getSouth(), width, height, scale, density };
      if (width && height) this.boxes.draw(canvas.getContext("2d"), area, this.selected);
      this.overlay.setBounds(view);
    });
  }
}
