// Reads a sandbox's files by their URIs, and fails as the editor expects a file system to.
import * as vscode from "vscode";
import { isKind } from "../connection";
import type { Context } from "../context";
import { explain } from "../errors";
import type { PathParams } from "../protocol";
import type { Sandbox } from "../sandbox";
import { inert } from "../text";
import { literal, pathOf } from "./uri";

/** A sandbox could otherwise feed the editor without end. */
const maxFileBytes = 256 << 20;

export async function onFile<T>(ctx: Context, uri: vscode.Uri, act: (sandbox: Sandbox, file: PathParams) => Promise<T>): Promise<T> {
  // Tabs are restored before the connection is up.
  await ctx.ready();
  const sandbox = ctx.sandboxes.find(({ id }) => id === uri.authority);
  if (!sandbox) throw vscode.FileSystemError.FileNotFound("Its sandbox has been removed, or belongs to no folder of this window.");
  try {
    return await act(sandbox, { sandbox: sandbox.id, path: literal(pathOf(uri)) });
  } catch (error) {
    if (error instanceof vscode.FileSystemError) throw error;
    // The editor puts this in notifications of its own.
    const message = inert(explain(error));
    if (isKind(error, "notFound")) throw vscode.FileSystemError.FileNotFound(message);
    if (isKind(error, "alreadyExists")) throw vscode.FileSystemError.FileExists(message);
    if (isKind(error, "permissionDenied")) throw vscode.FileSystemError.NoPermissions(message);
    throw vscode.FileSystemError.Unavailable(message);
  }
}

export async function readWhole(sandbox: Sandbox, file: PathParams, base = false): Promise<{ data: Buffer; hash?: string }> {
  const parts: Buffer[] = [];
  let hash: string | undefined;
  for (let offset = 0; offset <= maxFileBytes; ) {
    const part = await sandbox.project.request("fs/read", { ...file, offset, base }, { passive: true });
    const data = Buffer.from(part.data, "base64");
    hash ??= part.hash;
    parts.push(data);
    if (part.eof || data.length === 0) return { data: Buffer.concat(parts), hash };
    offset += data.length;
  }
  throw new Error(`${file.path} is larger than ${maxFileBytes >> 20} MiB. \`berth cp\` copies it out`);
}
