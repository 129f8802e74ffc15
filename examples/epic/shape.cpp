// A routine that works on plain arrays, so that Python can call it through ctypes.

#include <cmath>
#include <cstdint>

// Writes the width of each cluster: the standard deviation of its cells, weighted by energy.
// `cells` and `energies` hold the hits of one cluster after those of another.
extern "C" void cluster_widths(std::int64_t clusters, const std::int64_t* sizes,
                               const std::int64_t* cells, const double* energies, double* widths) {
  for (std::int64_t cluster = 0; cluster < clusters; ++cluster) {
    double total = 0, first = 0, second = 0;
    for (std::int64_t hit = 0; hit < sizes[cluster]; ++hit) {
      const double distance = cells[hit] - cells[0];
      total += energies[hit];
      first += energies[hit] * distance;
      second += energies[hit] * distance * distance;
    }
    const double variance = total > 0 ? second / total - std::pow(first / total, 2) : 0;
    widths[cluster] = std::sqrt(std::fmax(variance, 0));
    cells += sizes[cluster];
    energies += sizes[cluster];
  }
}
