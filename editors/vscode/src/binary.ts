// Finds the berth program. It knows nothing of the editor, so that it can be tested alone.
import { accessSync, constants, realpathSync, statSync } from "node:fs";
import * as path from "node:path";

export interface Places {
  /** The user's own `berth.path`, or "". */
  setting: string;
  bundled: string;
  searchPath: string;
  home: string;
  /** A program on the PATH is passed over if it lies in one of these, where a repository or an agent may have put it. */
  workspace: readonly string[];
}

export class BinaryMissing extends Error {}

export function findBinary(places: Places): string {
  if (places.setting) {
    const named = places.setting.startsWith("~/") ? path.join(places.home, places.setting.slice(2)) : places.setting;
    if (!path.isAbsolute(named) || !isProgram(named)) {
      throw new BinaryMissing(`The setting berth.path is "${places.setting}", which is not the absolute path of a program. Correct it, or clear it.`);
    }
    return named;
  }
  if (isProgram(places.bundled)) return places.bundled;
  const found = places.searchPath
    .split(path.delimiter)
    .filter((directory) => path.isAbsolute(directory))
    .map((directory) => path.join(directory, "berth"))
    .find((file) => isProgram(file) && !places.workspace.some((folder) => holds(folder, file)));
  if (found) return found;
  throw new BinaryMissing("The berth program is not in this extension, nor on the PATH outside the workspace. Install it, or name it in the setting berth.path.");
}

function isProgram(file: string): boolean {
  try {
    accessSync(file, constants.X_OK);
    return statSync(file).isFile();
  } catch {
    return false;
  }
}

function holds(folder: string, file: string): boolean {
  if (!statSync(folder, { throwIfNoEntry: false })) return false;
  const top = path.join(realpathSync(folder), path.sep);
  return [path.join(realpathSync(path.dirname(file)), "berth"), realpathSync(file)].some((place) => place.startsWith(top));
}
