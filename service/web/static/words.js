// Numbers and the server's messages, as the page says them.

export const number = (value, places = 0) =>
  value.toLocaleString("en-GB", { minimumFractionDigits: places, maximumFractionDigits: places });

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export const titled = (first, total) =>
  total > 1 ? `${first} and ${number(total - 1)} more` : first;

export function timeLeft(seconds) {
  if (seconds == null || seconds < 5) return "";
  if (seconds < 90) return `About ${5 * Math.round(seconds / 5)} seconds left`;
  if (seconds < 5400) return `About ${Math.round(seconds / 60)} minutes left`;
  return `About ${Math.round(seconds / 3600)} hours left`;
}

// The server's advice is for programs, which have other means.
const REWORDED = [
  [/; set bands, such as .*/s, ""],
  [/; set scale to try anyway$/, ""],
  [/^there is no job .*/s, "This search does not exist. It may have been deleted"],
  [/^the request has no image.*/s, "Choose an image too: these files are empty, or only describe one"],
  [/; name the file by path or URL in \/jobs, or raise (\w+)$/, ". Whoever runs the server can raise $1"],
  [/ \?input=N gives one's in pixels\.$/, " Download each by itself to get them in pixels."],
  [/ If they are one mosaic and not a time series, use mosaic=true\.$/, ""],
  [/^gsd was not used/, "“Metres a pixel” was not used"],
  [/^gsd: /, "Metres a pixel: "],
  [/^bands: /, "Bands: "],
  [/^(the|a|there|this|without) /, (word) => word[0].toUpperCase() + word.slice(1)],
];

export function plain(message) {
  const text = REWORDED.reduce((text, [from, to]) => text.replace(from, to), message);
  return text.endsWith(".") ? text : `${text}.`;
}
