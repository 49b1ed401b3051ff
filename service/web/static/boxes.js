// One image's boxes, in columns. A plain pass over them is quick enough for every question.

import { call } from "./api.js";

// Under this many screen pixels long, a box is drawn as a dot. In a crowd, under the second.
const DOT = 4, DOT_IN_A_CROWD = 14, CROWD = 6000;

export async function loadBoxes(path, signal) {
  const buffer = await (await call(`${path}/boxes`, { signal })).arrayBuffer();
  const start = new Uint8Array(buffer).indexOf(10) + 1;
  const image = JSON.parse(new TextDecoder().decode(buffer.slice(0, start)));
  return new Boxes(image, new Float64Array(buffer, start));
}

class Boxes {
  minScore = 0;
  hiddenClasses = new Set();

  constructor(image, values) {
    this.image = image;
    const count = (this.count = values.length / image.columns.length);
    image.columns.forEach((name, n) => (this[name] = values.subarray(n * count, (n + 1) * count)));
    this.cos = this.angle.map(Math.cos);
    this.sin = this.angle.map(Math.sin);
  }

  colour(label) {
    return this.image.colours[label % this.image.colours.length];
  }

  /** Sets `shown` to the boxes that pass, and gives each class's count whether hidden or not. */
  sift() {
    const { score, label, minScore } = this;
    const wanted = this.image.classes.map((name) => !this.hiddenClasses.has(name));
    const counts = new Uint32Array(wanted.length), shown = new Uint32Array(this.count);
    let size = 0;
    for (let i = 0; i < this.count; i++) {
      if (score[i] < minScore) continue;
      counts[label[i]]++;
      if (wanted[label[i]]) shown[size++] = i;
    }
    this.shown = shown.subarray(0, size);
    return counts;
  }

  /** The box at a point, or the nearest within `reach`, or -1. A ship wins over its harbour. */
  at(x, y, reach) {
    let best = -1, least = Infinity;
    for (const i of this.shown) {
      const dx = x - this.x[i], dy = y - this.y[i];
      const along = Math.abs(dx * this.cos[i] + dy * this.sin[i]) - this.length[i] / 2;
      const across = Math.abs(dy * this.cos[i] - dx * this.sin[i]) - this.width[i] / 2;
      const outside = Math.max(along, across, 0), cost = this.length[i] + 10 * outside;
      if (outside <= reach && cost < least) [best, least] = [i, cost];
    }
    return best;
  }

  /** `left` and `top` are in the image's pixels, each of which is `scale` of the screen's. */
  draw(context, { left, top, width, height, scale, density }, selected) {
    const { x, y, length, label } = this;
    const seen = this.#near(left, top, left + width / scale, top + height / scale);
    const shortest = (seen.length > CROWD ? DOT_IN_A_CROWD : DOT) / scale;
    const trace = (i) => {
      const u = (x[i] - left) * scale, v = (y[i] - top) * scale;
      const long = (length[i] * scale) / 2, short = (this.width[i] * scale) / 2;
      const ax = long * this.cos[i], ay = long * this.sin[i];
      const bx = -short * this.sin[i], by = short * this.cos[i];
      context.beginPath();
      context.moveTo(u - ax - bx, v - ay - by);
      context.lineTo(u + ax - bx, v + ay - by);
      context.lineTo(u + ax + bx, v + ay + by);
      context.lineTo(u - ax + bx, v - ay + by);
      context.closePath();
    };
    context.reset();
    const outlined = this.#dot(context, seen, shortest, left, top, scale * density, density);
    context.scale(density, density);
    let last;
    for (const i of outlined) {
      if (label[i] !== last) context.strokeStyle = this.colour((last = label[i]));
      // A thick line would hide a small object. A line one device pixel wide is the quickest.
      const thickness = Math.min(Math.max((this.width[i] * scale) / 14, 1), 2);
      context.lineWidth = seen.length > CROWD ? 1 / density : thickness;
      trace(i);
      context.stroke();
    }
    if (selected < 0) return;
    trace(selected);
    for ([context.strokeStyle, context.lineWidth] of [["#000", 7], ["#fff", 3]]) context.stroke();
  }

  /** The shown boxes that may reach into an area. The best come last, to be drawn on top. */
  #near(left, top, right, bottom) {
    const { x, y, length, shown } = this, near = new Uint32Array(shown.length);
    let size = 0;
    for (let n = shown.length - 1; n >= 0; n--) {
      const i = shown[n], reach = length[i];
      if (x[i] < left - reach || x[i] > right + reach) continue;
      if (y[i] > top - reach && y[i] < bottom + reach) near[size++] = i;
    }
    return near.subarray(0, size);
  }

  /** Writes the short ones as pixels, which is far quicker than as shapes, and gives the others. */
  #dot(context, chosen, shortest, left, top, scale, density) {
    const { x, y, length, label } = this, others = [];
    if (!chosen.some((i) => length[i] < shortest)) return chosen;
    const { width, height } = context.canvas, side = Math.round(2 * density);
    const picture = context.createImageData(width, height);
    const pixels = new Uint32Array(picture.data.buffer);
    const colours = Uint32Array.from(this.image.classes, (_, label) => {
      const bytes = `${this.colour(label)}ff`.match(/\w\w/g).map((hex) => parseInt(hex, 16));
      return new Uint32Array(Uint8Array.from(bytes).buffer)[0];
    });
    for (let n = 0; n < chosen.length; n++) {
      const i = chosen[n];
      if (length[i] >= shortest) {
        others.push(i);
        continue;
      }
      const u = Math.round((x[i] - left) * scale - side / 2);
      const v = Math.round((y[i] - top) * scale - side / 2);
      if (u < 0 || v < 0 || u + side > width || v + side > height) continue;
      const colour = colours[label[i]];
      for (let row = v; row < v + side; row++) {
        for (let column = u; column < u + side; column++) pixels[row * width + column] = colour;
      }
    }
    context.putImageData(picture, 0, 0);
    return others;
  }
}
