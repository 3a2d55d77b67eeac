// The addresses of a sandbox's files: berth://ID/NAME/relative/path, and berth://ID/NAME@root/absolute/path.
// The id decides. The name is there for tabs and breadcrumbs to show.
import * as vscode from "vscode";
import type { Sandbox } from "../sandbox";

export const liveScheme = "berth";
/** Read-only. Its query names the version. */
export const versionScheme = "berth-version";
export type Version = "base" | "current" | "absent";

const outside = "@root";

/** The path is as changes/list gives it: relative to the workspace, or absolute. */
export function fileUri(sandbox: Sandbox, path: string): vscode.Uri {
  const rest = path.startsWith("/") ? outside + path : path && `/${path}`;
  // The editor quotes a file's name in its own notifications, where `](` could make a link. pathOf takes the space out again.
  const unlinked = rest.replace(/\/$/, "").replace(/\](\u200b*)\(/g, "]$1\u200b(");
  return vscode.Uri.from({ scheme: liveScheme, authority: sandbox.id, path: `/${sandbox.name}${unlinked}` });
}

export function versionUri(file: vscode.Uri, version: Version): vscode.Uri {
  return file.with({ scheme: versionScheme, query: version });
}

/** The inverse of fileUri. */
export function pathOf(uri: vscode.Uri): string {
  const [, top = "", ...rest] = uri.path.split("/");
  return (top.endsWith(outside) ? "/" : "") + rest.join("/").replace(/\](\u200b*)\u200b\(/g, "]$1(");
}

/** For fs/*, to which a leading `~` would mean the home. */
export function literal(path: string): string {
  return path.startsWith("~") ? `./${path}` : path;
}

export function isSandboxUri(value: unknown): value is vscode.Uri {
  return value instanceof vscode.Uri && (value.scheme === liveScheme || value.scheme === versionScheme);
}
