// Which rows the view has. A row is also the argument of the commands that act on it.
import { messageOf } from "../connection";
import { literal } from "../files/uri";
import { isActive, type Project } from "../project";
import type { Alert, FileChange, NetRefusal, Overlap, Run } from "../protocol";
import type { Sandbox } from "../sandbox";
import { count } from "../text";

export type Row =
  | { kind: "project"; project: Project }
  | { kind: "run"; project: Project; run: Run }
  /** A line of text, which runs its command on the sandbox, or else on the project. */
  | { kind: "line"; project: Project; sandbox?: Sandbox; label: string; detail?: string; icon: string; command?: string }
  | { kind: "sandbox" | "changes" | "refusals"; sandbox: Sandbox }
  | { kind: "change"; sandbox: Sandbox; change: FileChange }
  | { kind: "alert"; sandbox: Sandbox; alert: Alert }
  | { kind: "overlap"; sandbox: Sandbox; overlap: Overlap }
  | { kind: "refusal"; sandbox: Sandbox; refusal: Omit<NetRefusal, "sandbox" | "reason"> & { reason?: string } }
  | { kind: "port"; sandbox: Sandbox; port: number }
  | { kind: "directory" | "file"; sandbox: Sandbox; path: string; conflicted?: boolean };

export type RowOf<K extends Row["kind"]> = Row & { kind: K };

export function isRow<K extends Row["kind"]>(value: unknown, ...kinds: K[]): value is RowOf<K> {
  return typeof value === "object" && value !== null && "kind" in value && (kinds.length === 0 || kinds.includes(value.kind as K));
}

const sandboxRow = new WeakMap<Sandbox, Row>();

/** Always the same object, by which the editor finds the row to redraw. */
export function rowOf(sandbox: Sandbox): Row {
  const row = sandboxRow.get(sandbox) ?? { kind: "sandbox", sandbox };
  sandboxRow.set(sandbox, row);
  return row;
}

/** A sandbox's rows are sent anew at each change, so its lists are bounded. */
const maxFiles = 500;
const maxWarnings = 10;

function line(owner: Project | Sandbox, icon: string, label: string, detail?: string, command?: string): Row {
  return { kind: "line", ...("project" in owner ? { project: owner.project, sandbox: owner } : { project: owner }), icon, label, detail, command };
}

function bounded(sandbox: Sandbox, rows: Row[], limit: number, noun: string): Row[] {
  return rows.length > limit ? [...rows.slice(0, limit), line(sandbox, "ellipsis", `${rows.length - limit} more ${noun}`)] : rows;
}

/** With no rows at all, the editor shows the welcome view. */
export function topRows(projects: readonly Project[]): Row[] {
  const [only] = projects;
  if (projects.every(({ state, sandboxes, needsTrust }) => state === "missing" || (state !== "lost" && sandboxes.size === 0 && !needsTrust))) return [];
  return only && projects.length === 1 ? projectRows(only) : projects.map((project) => ({ kind: "project", project }));
}

function projectRows(project: Project): Row[] {
  if (project.state === "connecting") return [line(project, "loading~spin", "Connecting…")];
  if (project.state !== "ready") return [line(project, "debug-disconnect", "Reconnecting to berth…", project.problem, "showLog")];
  const sandboxes = [...project.sandboxes.values()].sort((a, b) => Date.parse(a.info.createdAt) - Date.parse(b.info.createdAt));
  return [
    ...(project.needsTrust ? [line(project, "shield", "The config needs your trust…", undefined, "trust")] : []),
    ...sandboxes.map(rowOf),
    ...(sandboxes.length === 0 ? [line(project, "add", "Create a sandbox…", undefined, "create")] : []),
  ];
}

function sandboxRows(sandbox: Sandbox): Row[] {
  const { info, project, work, runs } = sandbox;
  if (info.state === "creating") return [];
  if (info.state === "broken") return [line(sandbox, "error", info.problem ?? "Broken"), line(sandbox, "debug-restart", "Recreate it…", undefined, "recreate")];
  const active = runs.filter(isActive);
  const rows = (active.length > 0 ? active : runs.slice(0, 1)).map((run): Row => ({ kind: "run", project, run }));
  if (info.drift) rows.push(line(sandbox, "debug-restart", "Config changed: recreate…", info.changed?.join(", "), "recreate"));
  if (info.operation) {
    const { kind, conflicts } = info.operation;
    const solved = conflicts.length === 0;
    rows.push(
      line(sandbox, "warning", `Unfinished ${kind}`, solved ? "click to finish it" : `${count(conflicts.length, "file")} to solve`, solved ? "update" : undefined),
      ...bounded(sandbox, conflicts.map((path) => ({ kind: "file", sandbox, path, conflicted: true })), maxWarnings, "conflicts"),
    );
  }
  if (!sandbox.running) return [...rows, line(sandbox, "debug-start", "Start it to see its files", undefined, "start")];

  const ports = [...new Set([...(info.ports ?? []).map(({ port }) => port), ...(info.listening ?? [])])].sort((a, b) => a - b);
  rows.push(
    ...bounded(sandbox, (work?.alerts ?? []).map((alert) => ({ kind: "alert", sandbox, alert })), maxWarnings, "alerts"),
    ...bounded(sandbox, (work?.overlaps ?? []).map((overlap) => ({ kind: "overlap", sandbox, overlap })), maxWarnings, "overlaps"),
    ...(work?.notes ?? []).map((note) => line(sandbox, "info", note)),
  );
  if (sandbox.blocked.length > 0) rows.push({ kind: "refusals", sandbox });
  if (sandbox.workProblem) rows.push(line(sandbox, "info", "Changes cannot be listed", sandbox.workProblem, "refresh"));
  else if (work) rows.push({ kind: "changes", sandbox });
  rows.push(...bounded(sandbox, ports.map((port) => ({ kind: "port", sandbox, port })), maxWarnings, "ports"), { kind: "directory", sandbox, path: "" });
  if (active.length > 0) return rows;

  // The next steps are spelled out, for a user who does not know the icons yet.
  rows.push(line(sandbox, "sparkle", "Give an agent a task…", undefined, "run"));
  if (work && work.changes.length + work.commits.length > 0) {
    rows.push(line(sandbox, "diff-multiple", "Review the changes", undefined, "review"));
    if (sandbox.landable) rows.push(line(sandbox, "git-merge", `Merge${info.target ? ` into ${info.target}` : ""}…`, undefined, "merge"));
  } else if (work && runs.length > 0) {
    rows.push(line(sandbox, "trash", "Remove the sandbox", undefined, "remove"));
  }
  return rows;
}

async function directoryRows(sandbox: Sandbox, directory: string): Promise<Row[]> {
  const { entries } = await sandbox.project.request("fs/list", { sandbox: sandbox.id, path: literal(directory) }, { passive: true });
  const rows = entries
    .filter(({ name }) => name !== ".git")
    .map(({ name, type, targetType }): RowOf<"directory" | "file"> => {
      return { kind: (targetType ?? type) === "directory" ? "directory" : "file", sandbox, path: directory ? `${directory}/${name}` : name };
    });
  return bounded(sandbox, [...rows.filter(({ kind }) => kind === "directory"), ...rows.filter(({ kind }) => kind === "file")], maxFiles, "entries");
}

export async function rowsBelow(row: Row): Promise<Row[]> {
  if (row.kind === "project") return projectRows(row.project);
  if (row.kind === "run" || row.kind === "line") return [];
  const { sandbox } = row;
  switch (row.kind) {
    case "sandbox":
      return sandboxRows(sandbox);
    case "changes":
      return bounded(sandbox, (sandbox.work?.changes ?? []).map((change) => ({ kind: "change", sandbox, change })), maxFiles, "files");
    case "refusals":
      return bounded(sandbox, sandbox.blocked.map((refusal) => ({ kind: "refusal", sandbox, refusal })), maxWarnings, "hosts");
    case "directory":
      return directoryRows(sandbox, row.path).catch((error: unknown) => [line(sandbox, "error", messageOf(error))]);
    default:
      return [];
  }
}

export const ownTree = "your own tree";

/** Where else an overlapping file has changed. */
export function otherPlaces(sandbox: Sandbox, overlap: Overlap): string[] {
  return [...overlap.sandboxes.filter((name) => name !== sandbox.name), ...(overlap.userTree ? [ownTree] : [])];
}
