// The heat map's log scale. JSON has no infinity and no NaN, so they come as "inf" and "nan".

/** From dark to light, so that the order holds without colour. */
export const RAMP = [[62, 60, 130], [45, 112, 142], [40, 163, 134], [134, 205, 80], [245, 225, 60]];
/** The values that have no place on a log scale, and what the legend calls each. */
export const NO_COLOUR = new Map([[null, "no value"], [0, "zero"], ["inf", "infinite"], ["nan", "NaN"]]);

/** The powers of ten that enclose the values, or null if none is on the scale. */
export function decades(values) {
  let [low, high] = [Infinity, 0];
  for (const value of values) {
    if (value > 0) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  const first = Math.floor(Math.log10(low));
  return high ? [first, Math.max(Math.ceil(Math.log10(high)), first + 1)] : null;
}

/** Red, green, blue and alpha. */
export function colourOf(value, [low, high]) {
  const position = ((Math.log10(value) - low) / (high - low)) * (RAMP.length - 1);
  const below = Math.max(Math.min(Math.floor(position), RAMP.length - 2), 0);
  const mixed = RAMP[below].map((part, n) => part + (RAMP[below + 1][n] - part) * (position - below));
  return [...mixed, 255];
}

export function numberText(value) {
  if (typeof value !== "number") return value ?? "not read";
  const rounded = Number(value.toPrecision(4));
  return rounded && (rounded < 1e-3 || rounded >= 1e5) ? rounded.toExponential() : String(rounded);
}
