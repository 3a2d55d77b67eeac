// Gives an agent a task, shows its output, and cancels it.
import { posix } from "node:path";
import * as vscode from "vscode";
import type { Context } from "../context";
import { ask, pick, type Choice } from "../dialogs";
import { isSandboxUri, pathOf } from "../files/uri";
import { perform } from "../perform";
import { isActive, type Project } from "../project";
import type { Run, StartRunParams } from "../protocol";
import type { Sandbox } from "../sandbox";
import type { Transcripts } from "../transcripts";
import { isRow } from "../view/rows";
import { askForSandbox } from "./create";
import { namedSandbox, pickOrOnly, projectOf, refusal, sandboxChoice } from "./target";

type Task = Pick<StartRunParams, "prompt" | "template" | "promptFile" | "args" | "label">;

const lastAgentKey = "lastAgent";
const required = (text: string) => (text ? undefined : "Say what the agent should do.");

export function registerRuns(ctx: Context, transcripts: Transcripts): void {
  async function begin(project: Project, params: StartRunParams): Promise<void> {
    const run = await perform(project, `Starting ${params.agent ?? "the agent"}`, "run/start", params);
    project.noteRun(run);
    transcripts.show(project, run);
  }

  async function start(target: unknown, askForTask: (project: Project) => Promise<Task>): Promise<void> {
    const named = await namedSandbox(ctx, target);
    const project = named?.project ?? (await projectOf(ctx, target));
    const task = await askForTask(project);
    const agent = await pickAgent(ctx, project);
    const sandbox = named ?? (await pickPlace(ctx, project));
    const { name, ...options } = sandbox ? { name: sandbox.id } : await askForSandbox(project);
    await begin(project, { ...task, ...options, agent, sandbox: name });
    if (!sandbox) await vscode.commands.executeCommand("berth.sandboxes.focus");
  }

  // A task that never started, as for want of an agent, need not be typed again.
  let unsent: string | undefined;
  ctx.command("run", async (target) => {
    await start(target, async () => {
      const placeHolder = "Fix the failing test in login.test.ts, and commit";
      unsent = await ask("Give an agent a task", { prompt: "It works unattended, inside the sandbox", value: unsent, placeHolder, check: required });
      return typed(unsent);
    });
    unsent = undefined;
  });
  ctx.command("runFile", (target) => start(target, async (project) => fromFile(target instanceof vscode.Uri ? target : await pickPromptFile(project))));
  ctx.command("runSelection", () => {
    const editor = vscode.window.activeTextEditor;
    if (!editor || editor.selection.isEmpty) throw refusal("Select some text first");
    return start(editor.document.uri, () => fromSelection(editor));
  });
  ctx.command("solveConflicts", (target) => {
    const prompt = "Solve the git conflicts in this repository, keeping the intent of both sides, and finish the merge with a commit.";
    return start(target, async () => typed(await ask("Give an agent a task", { prompt: "Change it as you like", value: prompt, check: required })));
  });
  ctx.command("resume", async (target) => {
    const { project, run } = await runOf(ctx, target, "No conversation can be continued", (run) => !isActive(run) && !!run.resumable);
    const prompt = await ask(`Continue with ${run.agent} in ${run.sandbox}`, { prompt: "It remembers the conversation", check: required });
    await begin(project, { ...typed(prompt), resume: run.id });
  });
  ctx.command("showOutput", async (target) => {
    const { project, run } = await runOf(ctx, target, "No agent has run in this project", () => true);
    transcripts.show(project, run);
  });
  ctx.command("cancel", async (target) => {
    const { project, run } = await runOf(ctx, target, "No agent is at work", isActive);
    project.noteRun(await perform(project, `Cancelling ${run.agent}`, "run/cancel", { run: run.id }));
  });
}

async function runOf(ctx: Context, target: unknown, none: string, fits: (run: Run) => boolean): Promise<{ project: Project; run: Run }> {
  if (isRow(target, "run")) return target;
  await ctx.ready();
  const runs = ctx.projects.flatMap((project) => [...project.runs.values()].filter(fits).map((run) => ({ project, run })));
  const choices = runs
    .sort((a, b) => Date.parse(b.run.startedAt) - Date.parse(a.run.startedAt))
    .map((value) => ({ value, label: `${value.run.agent} in ${value.run.sandbox}`, description: value.run.status, detail: value.run.label ?? value.run.title }));
  return pickOrOnly("Which run?", choices, none);
}

export async function pickAgent(ctx: Context, project: Project): Promise<string> {
  const { agents, default: configured } = await project.request("agent/list", {});
  const first = ctx.extension.workspaceState.get<string>(lastAgentKey) ?? configured;
  const choices = [...agents.filter((name) => name === first), ...agents.filter((name) => name !== first)].map((name) => {
    return { value: name, label: name, icon: "hubot", description: name === configured ? "default" : name === first ? "last used" : undefined };
  });
  const agent = await pick("Which agent?", choices);
  await ctx.extension.workspaceState.update(lastAgentKey, agent);
  return agent;
}

/** Undefined stands for a new sandbox. */
async function pickPlace(ctx: Context, project: Project): Promise<Sandbox | undefined> {
  const free = [...project.sandboxes.values()].filter((sandbox) => sandbox.info.state !== "broken" && !sandbox.runs.some(isActive));
  if (free.length === 0) return undefined;
  const choices: Choice<Sandbox | undefined>[] = free.map((sandbox) => sandboxChoice(ctx, sandbox));
  return pick("Where should it work?", [...choices, { value: undefined, label: "In a new sandbox…", icon: "add" }]);
}

/** A label has at most 200 bytes, and a character up to four. */
function labelOf(text: string): string {
  const characters = Array.from(text.trim().split("\n", 1)[0] ?? "");
  return characters.length > 49 ? `${characters.slice(0, 49).join("")}…` : characters.join("");
}

function typed(prompt: string): Task {
  return { prompt, label: labelOf(prompt) };
}

/** A selection is sent as it is: unlike a prompt file, it can run no command. */
async function fromSelection({ document, selection }: vscode.TextEditor): Promise<Task> {
  const text = document.getText(selection);
  const wish = await ask("Give an agent the selection", { prompt: "What should it do with it? Leave this empty if the selection is the task" });
  if (!wish) return typed(text);
  const file = isSandboxUri(document.uri) ? pathOf(document.uri) : vscode.workspace.asRelativePath(document.uri, false);
  return typed(`${wish}\n\nFrom ${file}, line ${selection.start.line + 1}:\n\n${text}`);
}

async function pickPromptFile(project: Project): Promise<vscode.Uri> {
  const kept = await vscode.workspace.findFiles(new vscode.RelativePattern(project.folder, ".berth/**/*.{md,txt}"), null, 100);
  const active = vscode.window.activeTextEditor?.document.uri;
  const choices: Choice<vscode.Uri | undefined>[] = [...(active && active.scheme !== "output" ? [active] : []), ...kept].map((uri) => {
    return { value: uri, label: posix.basename(uri.path), description: uri === active ? "the open file" : vscode.workspace.asRelativePath(uri), icon: "file" };
  });
  const uri =
    (await pick("Which prompt file?", [...choices, { value: undefined, label: "Browse…", icon: "folder-opened" }])) ??
    (await vscode.window.showOpenDialog({ defaultUri: project.folder.uri, openLabel: "Use as the Prompt" }))?.[0];
  if (!uri) throw new vscode.CancellationError();
  return uri;
}

async function fromFile(uri: vscode.Uri): Promise<Task> {
  const document = await vscode.workspace.openTextDocument(uri);
  const name = posix.basename(uri.path);
  const keys = new Set(Array.from(document.getText().matchAll(/(?<!\\)\{\{\s*([A-Za-z_]\w*)\s*\}\}/g), ([, key = ""]) => key));
  const args: string[] = [];
  for (const key of keys) {
    if (key === "SOURCE_BRANCH" || key === "TARGET_BRANCH") continue;
    const value = await ask(`${name}: the value of ${key}`, { prompt: "Leave this empty to use the config's" });
    if (value) args.push(`${key}=${value}`);
  }
  // The host reads a file on disk itself, and follows no link that a sandbox has planted.
  const source = uri.scheme === "file" && !document.isDirty ? { promptFile: uri.fsPath } : { template: document.getText() };
  return { ...source, args, label: labelOf(name) };
}
