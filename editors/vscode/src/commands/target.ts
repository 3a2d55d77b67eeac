// Finds what a command acts on: what its argument names, or else what the user picks.
// A row's button gets no argument if it is clicked while the editor redraws the row, so its command must be able to ask.
import * as vscode from "vscode";
import { BerthError } from "../connection";
import type { Context } from "../context";
import { pick, type Choice } from "../dialogs";
import { isSandboxUri } from "../files/uri";
import type { Project } from "../project";
import type { Sandbox } from "../sandbox";
import { isRow } from "../view/rows";

/** A command that does not apply just now. */
export function refusal(message: string, hint = ""): BerthError {
  return new BerthError(message, { kind: "refused", hint });
}

async function readyProjects(ctx: Context): Promise<Project[]> {
  if (!vscode.workspace.isTrusted) throw refusal("berth does nothing in Restricted Mode", "trust this workspace first");
  await ctx.ready();
  const ready = ctx.projects.filter(({ state }) => state === "ready");
  if (ready.length === 0) throw refusal(ctx.projects[0]?.problem ?? "berth works on a project", ctx.projects[0] ? "" : "open its folder first");
  return ready;
}

/** Does not ask where there is no choice. */
export async function pickOrOnly<T>(title: string, choices: readonly Choice<T>[], none: string): Promise<T> {
  const [first] = choices;
  if (!first) throw refusal(none);
  return choices.length === 1 ? first.value : pick(title, choices);
}

export async function projectOf(ctx: Context, target: unknown): Promise<Project> {
  if (isRow(target)) return "project" in target ? target.project : target.sandbox.project;
  const projects = await readyProjects(ctx);
  const folder = target instanceof vscode.Uri ? vscode.workspace.getWorkspaceFolder(target) : undefined;
  const own = ctx.projects.find((project) => project.folder.uri.fsPath === folder?.uri.fsPath);
  if (own && own.state !== "ready") throw refusal(`berth is not connected for ${own.folder.name}`, own.problem);
  const choices = projects.map((project) => ({ value: project, label: project.folder.name, description: project.root, icon: "root-folder" }));
  return own ?? pickOrOnly("Which project?", choices, "No project is open");
}

export async function namedSandbox(ctx: Context, target: unknown): Promise<Sandbox | undefined> {
  if (isRow(target, "run")) return target.project.sandbox(target.run.sandboxId);
  if (isRow(target)) return "sandbox" in target ? target.sandbox : undefined;
  if (!isSandboxUri(target)) return undefined;
  const sandbox = ctx.sandboxes.find(({ id }) => id === target.authority);
  if (!sandbox) throw refusal("The sandbox of that file has been removed");
  return sandbox;
}

export function sandboxChoice(ctx: Context, sandbox: Sandbox): Choice<Sandbox> {
  const facts = [ctx.projects.length > 1 && sandbox.project.folder.name, sandbox.info.state, sandbox.info.branch ?? sandbox.info.checkout];
  return { value: sandbox, label: sandbox.name, description: facts.filter(Boolean).join(" · "), icon: "vm" };
}

/** The verb completes "Which sandbox do you want to …?". */
export async function sandboxOf(ctx: Context, target: unknown, verb: string, fits: (sandbox: Sandbox) => boolean = () => true): Promise<Sandbox> {
  const named = await namedSandbox(ctx, target);
  if (named) return named;
  await readyProjects(ctx);
  const choices = ctx.sandboxes.filter(fits).map((sandbox) => sandboxChoice(ctx, sandbox));
  if (choices.length === 0) throw refusal(`There is no sandbox to ${verb}`);
  return pick(`Which sandbox do you want to ${verb}?`, choices);
}
