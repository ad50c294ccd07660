# Write R's model matrix for each formula in DIRECTORY/formulas.txt, with the columns that lme4 keeps.
library(splines)
directory <- commandArgs(TRUE)[1]
invisible(Sys.setlocale("LC_COLLATE", "C.UTF-8"))
icuSetCollate(locale = "en_US")
data <- read.csv(file.path(directory, "data.csv"), na.strings = c("NA", ""))
data$day <- as.Date(data$day)
formulas <- readLines(file.path(directory, "formulas.txt"))
for (i in seq_along(formulas)) try(silent = TRUE, suppressWarnings({
  frame <- model.frame(as.formula(formulas[i]), data, drop.unused.levels = TRUE)
  x <- model.matrix(attr(frame, "terms"), frame)
  decomposition <- qr(x)
  is_independent <- seq_len(ncol(x)) %in% decomposition$pivot[seq_len(decomposition$rank)]
  offset <- if (is.null(model.offset(frame))) 0 else model.offset(frame)
  table <- cbind(x[, is_independent, drop = FALSE], response = model.response(frame), offset = offset)
  if (!all(is_independent)) file.create(file.path(directory, paste0(i - 1, ".dropped")))
  write.csv(table, file.path(directory, paste0(i - 1, ".csv")), row.names = FALSE)
}))
