// Drives the trainer and reports on it. `?device=cpu` trains without WebGPU.

import { drawCurve, drawMap, mapPlaces } from "./draw.js";
import init, { Trainer, points } from "./rushlight_browser.js";

const STEPS = 80;
const STEPS_PER_MAP = 10;

const element = (id) => document.getElementById(id);

/** The loss of each step so far. */
export const losses = [];

async function train(device) {
  await init();
  const trainer = await Trainer.open(device);
  element("status").textContent = `Compiling for ${trainer.device()}…`;
  element("charts").hidden = false;
  for (let step = 1; step <= STEPS; step++) {
    const loss = await trainer.step();
    losses.push(loss);
    element("status").textContent =
      `Step ${step} of ${STEPS} on ${trainer.device()}: loss ${loss.toFixed(4)}`;
    drawCurve(element("curve"), losses, STEPS);
    if (step === 1 || step % STEPS_PER_MAP === 0) {
      drawMap(element("map"), await trainer.predict(mapPlaces), points());
      // Steps on the CPU never wait, so the browser needs a turn in which to paint.
      await new Promise((resolve) => setTimeout(resolve));
    }
  }
}

try {
  await train(new URLSearchParams(location.search).get("device") ?? "webgpu");
  document.body.dataset.state = "done";
} catch (error) {
  element("cause").textContent = `Cannot train: ${error.message.replace(/\.?$/, ".")}`;
  element("problem").hidden = false;
  element("status").hidden = losses.length === 0;
  document.body.dataset.state = "failed";
}
