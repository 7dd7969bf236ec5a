// The two charts. Each canvas has twice the pixels that it takes on the page.

const COLORS = [
  [0, 114, 178],
  [230, 159, 0],
  [0, 158, 115],
];
const CELLS = 48;

/** The (x, y) of the middle of each cell of the map, row by row. */
export const mapPlaces = Float32Array.from({ length: CELLS * CELLS * 2 }, (_, index) => {
  const cell = Math.floor(index / 2);
  const along = index % 2 === 0 ? cell % CELLS : Math.floor(cell / CELLS);
  return ((along + 0.5) / CELLS) * 2 - 1;
});

export function drawCurve(canvas, losses, steps) {
  const pen = canvas.getContext("2d");
  const [left, right, top, bottom] = [70, canvas.width - 30, 20, canvas.height - 50];
  const highest = Math.ceil(Math.max(...losses) / 0.4) * 0.4;
  const x = (step) => left + ((right - left) * step) / steps;
  const y = (loss) => bottom - ((bottom - top) * loss) / highest;

  pen.reset();
  pen.font = "26px system-ui, sans-serif";
  pen.textAlign = "center";
  pen.textBaseline = "middle";
  for (const share of [0, 0.25, 0.5, 0.75, 1]) {
    pen.fillStyle = "#ddd";
    pen.fillRect(left, y(share * highest) - 1, right - left, 2);
    pen.fillStyle = "#555";
    pen.fillText((share * highest).toFixed(1), left / 2, y(share * highest));
    pen.fillText(share * steps, x(share * steps), bottom + 30);
  }
  losses.forEach((loss, index) => pen.lineTo(x(index + 1), y(loss)));
  pen.strokeStyle = `rgb(${COLORS[0]})`;
  pen.lineWidth = 4;
  pen.lineJoin = "round";
  pen.stroke();
}

/** `chances` holds each spiral's probability at each of `mapPlaces`. */
export function drawMap(canvas, chances, points) {
  const image = new ImageData(CELLS, CELLS);
  for (let cell = 0; cell < CELLS * CELLS; cell++) {
    const chance = (spiral) => chances[cell * COLORS.length + spiral];
    const mix = (channel) => COLORS.reduce((sum, rgb, spiral) => sum + rgb[channel] * chance(spiral), 0);
    image.data.set([mix(0), mix(1), mix(2), 90], cell * 4);
  }
  const cells = new OffscreenCanvas(CELLS, CELLS);
  cells.getContext("2d").putImageData(image, 0, 0);

  const pen = canvas.getContext("2d");
  const pixel = (coordinate) => ((coordinate + 1) / 2) * canvas.width;
  pen.reset();
  pen.drawImage(cells, 0, 0, canvas.width, canvas.height);
  for (let point = 0; point < points.length / 2; point++) {
    pen.beginPath();
    pen.arc(pixel(points[2 * point]), pixel(points[2 * point + 1]), 5, 0, 2 * Math.PI);
    pen.fillStyle = `rgb(${COLORS[point % COLORS.length]})`;
    pen.fill();
  }
}
