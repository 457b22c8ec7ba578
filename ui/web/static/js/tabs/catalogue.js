// What is on disk, for the Models tab, the lists of models and the LoRA library.

import { call, oneAtATime } from "../server.js";
import { update } from "../store.js";

export const refreshModels = oneAtATime(async () => {
  update({ catalogue: await call("catalogue") });
});
