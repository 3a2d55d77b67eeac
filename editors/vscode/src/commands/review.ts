// Opens a sandbox's files and diffs.
import { posix } from "node:path";
import * as vscode from "vscode";
import { isKind } from "../connection";
import type { Context } from "../context";
import { notify } from "../dialogs";
import { fileUri, isSandboxUri, literal, liveScheme, pathOf, versionUri } from "../files/uri";
import { ensureRunning, perform } from "../perform";
import type { FileChange } from "../protocol";
import { showReport } from "../reports";
import type { Sandbox } from "../sandbox";
import { reviewTitle } from "../tabs";
import { inert } from "../text";
import { isRow, otherPlaces, ownTree, type RowOf } from "../view/rows";
import { pickOrOnly, refusal, sandboxOf } from "./target";

/** The editor reads both sides of each before it shows any. */
const maxReviewed = 300;

export function registerReview(ctx: Context): void {
  ctx.command("review", async (target) => review(ctx, await sandboxOf(ctx, target, "review")));
  ctx.command("diff", async (target) => {
    const { sandbox, path } = await fileOf(ctx, target);
    await diff(sandbox, path);
  });
  ctx.command("openFile", async (target) => {
    const { sandbox, path } = await fileOf(ctx, target);
    await vscode.commands.executeCommand("vscode.open", fileUri(sandbox, path));
  });
  ctx.command("showAlert", (target) => isRow(target, "alert") && showAlert(target));
  ctx.command("compare", (target) => isRow(target, "overlap") && compare(target));
}

/** The file that a row names, or else the one in the editor. Its sandbox is started. */
export async function fileOf(ctx: Context, target: unknown): Promise<{ sandbox: Sandbox; path: string }> {
  const named = isRow(target, "change", "file") || isSandboxUri(target) ? target : vscode.window.activeTextEditor?.document.uri;
  if (!named || (named instanceof vscode.Uri && !isSandboxUri(named))) throw refusal("Open a file of a sandbox first");
  const sandbox = await sandboxOf(ctx, named, "use");
  await ensureRunning(sandbox);
  return { sandbox, path: named instanceof vscode.Uri ? pathOf(named) : named.kind === "change" ? named.change.path : named.path };
}

function sidesOf(sandbox: Sandbox, change: Pick<FileChange, "path" | "kind" | "from">): [vscode.Uri, vscode.Uri] {
  const file = fileUri(sandbox, change.path);
  return [versionUri(fileUri(sandbox, change.from ?? change.path), "base"), change.kind === "deleted" ? versionUri(file, "absent") : file];
}

async function diff(sandbox: Sandbox, path: string): Promise<void> {
  const change = sandbox.work?.changes.find((change) => change.path === path) ?? { path, kind: "changed" };
  await vscode.commands.executeCommand("vscode.diff", ...sidesOf(sandbox, change), inert(`${posix.basename(path)} (base ↔ ${sandbox.name})`));
}

export async function review(ctx: Context, sandbox: Sandbox): Promise<void> {
  await ensureRunning(sandbox);
  const { changes } = await perform(sandbox.project, `Listing the changes of ${sandbox.name}`, "changes/list", { sandbox: sandbox.id });
  await vscode.commands.executeCommand("berth.sandboxes.focus");
  if (changes.length === 0) {
    notify(ctx, "info", `${sandbox.name} has no changes to review.`);
    return;
  }
  const files = changes.slice(0, maxReviewed).map((change) => {
    const [base, now] = sidesOf(sandbox, change);
    return [fileUri(sandbox, change.path), change.kind === "created" ? undefined : base, now.scheme === liveScheme ? now : undefined];
  });
  await vscode.commands.executeCommand("vscode.changes", reviewTitle(sandbox), files);
  if (changes.length > maxReviewed) {
    notify(ctx, "warning", `This shows only the first ${maxReviewed} of ${changes.length} changed files.`, { "Show All as a Patch": () => showPatch(sandbox) });
  }
}

async function showPatch({ project, id, name }: Sandbox): Promise<void> {
  const { diff, truncated } = await perform(project, `Reading the changes of ${name}`, "changes/diff", { sandbox: id });
  await showReport(`Changes in ${name}`, truncated ? `This patch is cut short. Its end is missing.\n\n${diff}` : diff);
}

/** An alert may name a directory, a file that is gone, or a guard on one that cannot be read from inside. */
async function showAlert({ sandbox, alert }: RowOf<"alert">): Promise<void> {
  await ensureRunning(sandbox);
  const file = { sandbox: sandbox.id, path: literal(alert.path) };
  const info = await sandbox.project.request("fs/stat", file).catch((error: unknown) => {
    if (isKind(error, "notFound", "permissionDenied")) return undefined;
    throw error;
  });
  const type = info?.targetType ?? info?.type;
  if (type === "file") return diff(sandbox, alert.path);
  const entries = type === "directory" ? (await sandbox.project.request("fs/list", file)).entries.map(({ name }) => `  ${inert(name)}`) : [];
  const lines = [`${alert.path} in ${sandbox.name}: ${alert.reason}`, ...(info?.target ? [`It is a link to ${info.target}`] : [])];
  await showReport("berth alert", [...lines, ...(entries.length > 0 ? ["", "It holds:", ...entries] : [])].join("\n"));
}

async function compare({ sandbox, overlap }: RowOf<"overlap">): Promise<void> {
  const choices = otherPlaces(sandbox, overlap).map((place) => ({ value: place, label: place }));
  const place = await pickOrOnly(`Compare ${overlap.path} with`, choices, "That file no longer overlaps");
  const other = sandbox.project.named(place);
  if (!other && place !== ownTree) throw refusal(`${place} has been removed`);
  const theirs = other ? await copyIn(other, overlap.path) : ownCopy(sandbox, overlap.path);
  const title = inert(`${posix.basename(overlap.path)} (${place} ↔ ${sandbox.name})`);
  await vscode.commands.executeCommand("vscode.diff", theirs, await copyIn(sandbox, overlap.path), title);
}

function ownCopy(sandbox: Sandbox, path: string): vscode.Uri {
  if (path.split("/").includes("..")) throw refusal(`${path} is not in the project`);
  return vscode.Uri.joinPath(vscode.Uri.file(sandbox.project.root), path);
}

/** An overlap's path starts at the top of the project, which a mountless sandbox has in a directory of its workspace. */
async function copyIn(sandbox: Sandbox, path: string): Promise<vscode.Uri> {
  await ensureRunning(sandbox);
  const { changes } = await sandbox.project.request("changes/list", { sandbox: sandbox.id });
  const inProject = (inside: string) => (sandbox.info.checkout === "mountless" ? inside.slice(inside.indexOf("/") + 1) : inside);
  return sidesOf(sandbox, changes.find((change) => inProject(change.path) === path) ?? { path, kind: "deleted" })[1];
}
