// How each row looks. Tooltips are plain strings, which the editor does not read as Markdown.
import { posix } from "node:path";
import * as vscode from "vscode";
import { fileUri } from "../files/uri";
import { isActive } from "../project";
import type { FileChange, Run } from "../protocol";
import type { Sandbox } from "../sandbox";
import { count, few, inert } from "../text";
import type { Clicks } from "./clicks";
import { otherPlaces, type Row } from "./rows";

const { None, Collapsed, Expanded } = vscode.TreeItemCollapsibleState;
const icon = (name: string, color?: string) => new vscode.ThemeIcon(name, color ? new vscode.ThemeColor(color) : undefined);
const good = "testing.iconPassed";
const warning = "list.warningForeground";
const bad = "list.errorForeground";

interface Look {
  /** Keeps a row's folding and selection while its text changes. */
  id?: string;
  label: string;
  description?: string;
  /** The default is the label with the description. */
  tooltip?: (string | false | undefined)[];
  icon?: vscode.ThemeIcon;
  resource?: vscode.Uri;
  folding?: vscode.TreeItemCollapsibleState;
  /** The words that menus in package.json match, after the row's kind. */
  tags?: (string | false | undefined)[];
  command?: string;
}

export function itemOf(row: Row, clicks: Clicks): vscode.TreeItem {
  const look = lookOf(row);
  const item = new vscode.TreeItem(inert(look.label), look.folding ?? None);
  item.id = look.id && `${row.kind} ${look.id}`;
  item.description = look.description && inert(look.description);
  item.tooltip = (look.tooltip ?? [look.label, look.description]).flatMap((line) => (line ? [inert(line)] : [])).join("\n");
  item.iconPath = look.icon;
  item.resourceUri = look.resource;
  item.contextValue = [row.kind, ...(look.tags ?? [])].filter(Boolean).join(" ");
  if (look.command) item.command = clicks.commandFor(`${keyOf(row)} ${look.command} ${look.label}`, look.command, row);
  return item;
}

/** What tells a row from others of its label. */
function keyOf(row: Row): string {
  if (row.kind === "run") return `${row.run.sandboxId} ${row.run.id}`;
  if (row.kind === "project" || row.kind === "line") return ("sandbox" in row ? row.sandbox?.id : undefined) ?? row.project.folder.uri.toString();
  return `${row.sandbox.id} ${row.kind === "change" ? row.change.path : row.kind === "file" ? row.path : ""}`;
}

function lookOf(row: Row): Look {
  switch (row.kind) {
    case "project":
      return { id: row.project.folder.uri.toString(), label: row.project.folder.name, icon: icon("root-folder"), folding: Expanded };
    case "line":
      return { label: row.label, description: row.detail, icon: icon(row.icon), command: row.command };
    case "sandbox":
      return sandboxLook(row.sandbox);
    case "run":
      return runLook(row.run);
    case "changes":
      return changesLook(row.sandbox);
    case "change":
      return changeLook(row.sandbox, row.change);
    case "alert":
      return { label: row.alert.path, description: row.alert.reason, icon: icon("warning", warning), command: "showAlert" };
    case "overlap": {
      const description = `also changed in ${otherPlaces(row.sandbox, row.overlap).join(", ")}`;
      return { label: row.overlap.path, description, icon: icon("git-compare", warning), command: "compare" };
    }
    case "refusals":
      return { id: row.sandbox.id, label: "Blocked hosts", description: String(row.sandbox.blocked.length), icon: icon("circle-slash", warning), folding: Expanded };
    case "refusal":
      return { label: `${row.refusal.host}:${row.refusal.port}`, description: row.refusal.reason, icon: icon("globe"), tags: [row.refusal.rule && "allowable"] };
    case "port": {
      const published = row.sandbox.info.ports?.find(({ port }) => port === row.port);
      const description = published?.problem ?? published?.url ?? "click to open in the browser";
      return { label: `Port ${row.port}`, description, icon: icon("plug", published?.problem && bad), tags: [published && "published"], command: "openPort" };
    }
    case "directory": {
      const look = { id: `${row.sandbox.id} ${row.path}`, folding: Collapsed };
      return row.path ? { ...look, label: posix.basename(row.path), icon: vscode.ThemeIcon.Folder, resource: fileUri(row.sandbox, row.path) } : { ...look, label: "Files", icon: icon("files") };
    }
    case "file":
      if (row.conflicted) return { label: row.path, description: "conflict to solve", icon: icon("warning", bad), command: "openFile" };
      return { label: posix.basename(row.path), icon: vscode.ThemeIcon.File, resource: fileUri(row.sandbox, row.path), command: "openFile" };
  }
}

function sandboxLook(sandbox: Sandbox): Look {
  const { info } = sandbox;
  const working = sandbox.runs.find(isActive);
  const icons = { creating: icon("loading~spin"), running: icon("vm-running", good), stopped: icon("vm-outline"), broken: icon("error", bad), removed: icon("trash") };
  return {
    // A row that had no children when it first showed would stay folded.
    id: `${info.id} ${String(info.state === "creating")}`,
    label: info.name,
    description: [working ? `${working.agent} at work` : info.state, info.checkout !== "worktree" && info.checkout, info.branch].filter(Boolean).join(" · "),
    tooltip: [
      `${info.name} is ${info.state}`,
      info.problem,
      `Checkout: ${info.checkout}`,
      `Backend: ${info.backend}${info.image ? `, ${info.image}` : ""}`,
      info.branch && `Branch: ${info.branch}`,
      info.target && `Merges into: ${info.target}`,
      `Network: ${info.network}`,
      `SSH host: ${info.sshHost}`,
    ],
    icon: icons[info.state],
    folding: info.state === "creating" ? None : Expanded,
    tags: [info.state, (info.state === "running" || info.state === "stopped") && "usable", sandbox.landable && "landable"],
  };
}

function runLook(run: Run): Look {
  const until = run.waitingUntil ? ` until ${new Date(run.waitingUntil).toLocaleTimeString()}` : "";
  const [status, look] = {
    queued: ["is queued", icon("watch")] as const,
    running: ["is working", icon("loading~spin")] as const,
    waiting: [`is waiting${until}`, icon("watch", warning)] as const,
    succeeded: ["finished", icon("pass", good)] as const,
    needsInput: ["has a question", icon("question", warning)] as const,
    failed: ["failed", icon("error", bad)] as const,
    cancelled: ["was cancelled", icon("circle-slash")] as const,
    interrupted: ["was interrupted", icon("warning", warning)] as const,
  }[run.status];
  const label = `${run.agent} ${status}${run.maxIterations > 1 ? ` (${run.iterations} of ${run.maxIterations})` : ""}`;
  return {
    id: run.id,
    label,
    description: run.label ?? run.title,
    tooltip: [label, run.label ?? run.title, run.waitingFor, run.question, run.error, run.hint, "Click to show its output"],
    icon: look,
    tags: [isActive(run) ? "active" : run.resumable && "resumable"],
    command: "showOutput",
  };
}

export function lineCounts(changes: readonly FileChange[]): string {
  const sum = (side: "added" | "removed") => changes.reduce((total, change) => total + change[side], 0);
  const counted = `+${sum("added")} −${sum("removed")}`;
  const uncounted = changes.filter((change) => change.uncounted).length;
  if (uncounted === 0) return counted;
  return uncounted === changes.length ? "not counted" : `${counted}, ${uncounted} not counted`;
}

function changesLook(sandbox: Sandbox): Look {
  const { changes = [], commits = [], truncated } = sandbox.work ?? {};
  if (changes.length + commits.length === 0) return { label: "No changes yet", icon: icon("diff"), tags: ["empty"] };
  const files = `${truncated ? "over " : ""}${count(changes.length, "file")} ${lineCounts(changes)}`;
  return {
    id: sandbox.id,
    label: "Changes",
    description: commits.length > 0 ? `${files} · ${count(commits.length, "commit")}` : files,
    tooltip: ["What the sandbox's work, committed or not, would change in its target", ...few(commits.map(({ sha, subject }) => `${sha.slice(0, 8)} ${subject}`), 10)],
    icon: icon("diff"),
    folding: Expanded,
    tags: ["some", sandbox.landable && "landable"],
  };
}

const changeIcons = {
  created: icon("diff-added", "gitDecoration.addedResourceForeground"),
  changed: icon("diff-modified", "gitDecoration.modifiedResourceForeground"),
  deleted: icon("diff-removed", "gitDecoration.deletedResourceForeground"),
  renamed: icon("diff-renamed", "gitDecoration.renamedResourceForeground"),
};

function changeLook(sandbox: Sandbox, change: FileChange): Look {
  const directory = posix.dirname(change.path);
  return {
    label: posix.basename(change.path),
    description: [change.binary ? "binary" : lineCounts([change]), change.conflicted && "conflicts", directory !== "." && directory].filter(Boolean).join(" · "),
    tooltip: [change.path, `${change.kind}${change.from ? ` from ${change.from}` : ""}${change.uncommitted ? ", not committed" : ""}`],
    icon: changeIcons[change.kind],
    tags: [change.kind !== "deleted" && "present", sandbox.landable && "landable"],
    command: "diff",
  };
}
