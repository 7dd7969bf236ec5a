// Loads the page in headless Chromium, whose WebGPU runs in software. CHROMIUM names the browser
// if it is not on the PATH, and SCREENSHOTS a folder for a picture of each page.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";
import { createInterface } from "node:readline";
import { after, before, test } from "node:test";
import { chromium } from "playwright-core";

const WEBGPU = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"];

let server, address, browser;

before(async () => {
  const command = ["run", "--package", "rushlight-browser", "--", "0"];
  server = spawn("cargo", command, { stdio: ["ignore", "pipe", "inherit"] });
  for await (address of createInterface(server.stdout)) break;
  assert.ok(address, "the server did not start");

  const onPath = process.env.PATH.split(delimiter).map((folder) => join(folder, "chromium"));
  const executablePath = process.env.CHROMIUM ?? onPath.find(existsSync);
  assert.ok(executablePath, "chromium is not on the PATH: install it or set CHROMIUM");
  browser = await chromium.launch({ executablePath, args: [...WEBGPU, "--disable-quic"] });
});

after(async () => {
  server.kill();
  await browser?.close();
});

/** Lets the page run to its end, after `prepare` has run in it, and tells what it shows. */
async function visit(name, query = "", prepare = () => {}) {
  const page = await browser.newPage({ viewport: { width: 1040, height: 640 } });
  const complaints = [];
  page.on("pageerror", (error) => complaints.push(error.message));
  page.on("console", (line) => /error|warning/.test(line.type()) && complaints.push(line.text()));
  await page.addInitScript(prepare);
  await page.goto(address + query);
  await page.waitForSelector("body[data-state]", { timeout: 300_000 }).catch((error) => {
    assert.fail([error.message, ...complaints].join("\n"));
  });
  if (process.env.SCREENSHOTS) {
    await page.screenshot({ path: join(process.env.SCREENSHOTS, `${name}.png`) });
  }
  const shown = await page.evaluate(async () => ({
    state: document.body.dataset.state,
    text: document.body.innerText,
    losses: (await import("./main.js")).losses,
  }));
  await page.close();
  return { ...shown, complaints };
}

function assertLearns({ state, text, losses, complaints }, device) {
  assert.deepEqual(complaints, []);
  assert.equal(state, "done", text);
  assert.ok(text.includes(`Step 80 of 80 on ${device}`), text);
  assert.ok(Math.abs(losses[0] - Math.log(3)) < 0.1, `the first loss is ${losses[0]}`);
  assert.ok(losses.at(-1) > 0 && losses.at(-1) < 0.1, `the last loss is ${losses.at(-1)}`);
}

test("the loss falls on WebGPU as it does on the CPU", async () => {
  const cpu = await visit("cpu", "?device=cpu");
  assertLearns(cpu, "cpu");
  const gpu = await visit("webgpu");
  assertLearns(gpu, "webgpu:0");
  for (const [step, loss] of gpu.losses.slice(0, 20).entries()) {
    assert.ok(Math.abs(loss - cpu.losses[step]) < 1e-3, `${loss} against ${cpu.losses[step]}`);
  }
});

for (const [name, prepare] of Object.entries({
  "no-webgpu": () => delete Navigator.prototype.gpu,
  "no-adapter": () => (GPU.prototype.requestAdapter = async () => null),
})) {
  test(`a browser with ${name} gets a plain message`, async () => {
    const { text, losses, complaints } = await visit(name, "", prepare);
    assert.match(text, /This browser lacks WebGPU.*Train on the CPU instead/);
    assert.deepEqual([losses, complaints], [[], []]);
  });
}

test("a lost device stops the training with a message", async () => {
  const { state, text, losses } = await visit("lost", "", () => {
    const { createCommandEncoder } = GPUDevice.prototype;
    GPUDevice.prototype.createCommandEncoder = function (...descriptor) {
      if (document.getElementById("status").textContent.startsWith("Step 3 ")) this.destroy();
      return createCommandEncoder.apply(this, descriptor);
    };
  });
  assert.equal(state, "failed");
  assert.match(text, /Cannot train: webgpu:0: .*lost/);
  assert.equal(losses.length, 3);
});
