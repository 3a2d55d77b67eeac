// Builds a .vsix: node scripts/package.mjs --out FILE [--berth PROGRAM] [--guest PROGRAM]... [--target PLATFORM] [--version V]
import { createVSIX } from "@vscode/vsce";
import { build } from "esbuild";
import { chmodSync, cpSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { basename, join, resolve } from "node:path";
import { parseArgs } from "node:util";

const text = { type: "string" };
const { values } = parseArgs({ options: { out: text, berth: text, guest: { ...text, multiple: true, default: [] }, target: text, version: text } });
const source = resolve(import.meta.dirname, "..");
// What is packed is put together elsewhere, so that builds for several platforms do not meet.
const stage = mkdtempSync(join(tmpdir(), "berth-vsix"));

function bundle(program, name) {
  cpSync(program, join(stage, "bin", name), { dereference: true });
  chmodSync(join(stage, "bin", name), 0o755);
}

try {
  await build({
    entryPoints: [join(source, "src/extension.ts")],
    outfile: join(stage, "out/extension.js"),
    absWorkingDir: source,
    bundle: true,
    platform: "node",
    target: "node20",
    external: ["vscode"],
  });
  const manifest = JSON.parse(readFileSync(join(source, "package.json"), "utf8"));
  manifest.version = values.version?.replace(/^v/, "") || manifest.version;
  writeFileSync(join(stage, "package.json"), JSON.stringify({ ...manifest, scripts: undefined, devDependencies: undefined }, null, 2));
  writeFileSync(join(stage, ".vscodeignore"), "");
  for (const name of ["README.md", "media"]) cpSync(join(source, name), join(stage, name), { recursive: true });
  cpSync(join(source, "node_modules/vscode-jsonrpc/License.txt"), join(stage, "out/vscode-jsonrpc.LICENSE.txt"));
  if (values.berth) bundle(values.berth, "berth");
  for (const guest of values.guest) bundle(guest, basename(guest));
  await createVSIX({
    cwd: stage,
    packagePath: resolve(values.out ?? "berth.vsix"),
    target: values.target,
    dependencies: false,
    allowMissingRepository: true,
    skipLicense: true,
  });
} finally {
  rmSync(stage, { recursive: true });
}
