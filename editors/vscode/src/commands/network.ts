// Ports that lead into a sandbox, and hosts that it may reach.
import * as vscode from "vscode";
import type { Context } from "../context";
import { ask, notify, pick } from "../dialogs";
import { ensureRunning, perform } from "../perform";
import type { Sandbox } from "../sandbox";
import { isRow } from "../view/rows";
import { refusal, sandboxOf } from "./target";

export function registerNetwork(ctx: Context): void {
  ctx.command("openPort", async (target) => {
    const sandbox = await sandboxOf(ctx, target, "open a port of");
    const port = isRow(target, "port") ? target.port : await askForPort(sandbox);
    await ensureRunning(sandbox);
    const { url, problem } = await perform(sandbox.project, `Publishing port ${port}`, "port/publish", { sandbox: sandbox.id, port });
    if (problem) throw refusal(problem);
    // In a remote window, the editor forwards the port itself.
    await vscode.env.openExternal(vscode.Uri.parse(url));
  });
  ctx.command("closePort", async (target) => {
    const sandbox = await sandboxOf(ctx, target, "stop publishing a port of", ({ info }) => !!info.ports?.length);
    const choices = (sandbox.info.ports ?? []).map(({ port, url }) => ({ value: port, label: `Port ${port}`, description: url }));
    const port = isRow(target, "port") ? target.port : await pick("Which port?", choices);
    await sandbox.project.request("port/unpublish", { sandbox: sandbox.id, port });
  });
  ctx.command("allow", async (target) => {
    const sandbox = await sandboxOf(ctx, target, "allow a host for");
    const rule = (isRow(target, "refusal") ? target.refusal.rule : undefined) ?? (await askForRule(sandbox));
    await sandbox.project.request("net/allow", { sandbox: sandbox.id, rule });
    sandbox.refreshBlocked();
    notify(ctx, "info", `${sandbox.name} may now reach ${rule}.`);
  });
}

async function askForPort(sandbox: Sandbox): Promise<number> {
  const answer = await ask(`Open a port of ${sandbox.name}`, {
    prompt: "The port that a server inside listens on",
    value: sandbox.info.listening?.[0]?.toString(),
    check: (port) => (/^[1-9]\d*$/.test(port) && Number(port) < 65536 ? undefined : "Enter a number from 1 to 65535."),
  });
  return Number(answer);
}

function askForRule(sandbox: Sandbox): Promise<string> {
  return ask(`Allow a host for ${sandbox.name}`, { prompt: "Such as example.com, *.example.com:443 or 10.1.0.0/16", check: (rule) => (rule ? undefined : "Name a host.") });
}
