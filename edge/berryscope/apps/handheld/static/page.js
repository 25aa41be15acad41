// Entry point. Each screen's module registers itself.

import { pollLiveView } from "./camera.js";
import "./item.js";
import "./list.js";
import "./plot.js";
import { showRoute } from "./screens.js";
import { pollState } from "./state.js";

showRoute();
pollState();
pollLiveView();
